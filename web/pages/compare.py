"""The forms that start a comparison or a tuning."""

import asyncio
import re
from urllib.parse import urlencode

from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...backend.console import Console
from ...backend.errors import BadRequest, ConsoleError
from ...backend.lab import questions, variants
from ...backend.lab.plans.compare import DEFAULT_MINUTES, Comparison
from ...backend.lab.plans.tune import search as tuning
from ...backend.lab.plans.tune.runs import BOUND_KL
from ...backend.lab.variants import WithModel
from ...backend.settings.schema import SERVING
from ...backend.wire.messages import Message
from ..inputs import console_of, flag, text_fields, whole_number
from ..rendering import Context, page, render
from . import controls, workload_form
from .relevance import Relevance
from .trials import start_trial
from .workload_form import Picked

# Each variant's changes to the saved settings, as the form has them.
Sides = list[dict[str, str]]

MOST_VARIANTS = 8
CHANGE_FIELD = re.compile(r"variant-(\d)-(\w+)")
CHANGEABLE = {
    name: option
    for name, option in WithModel.options.items()
    if option.group != SERVING and name not in ("stop_loops", "kind")
}


def _sides_in(fields: dict[str, str]) -> Sides:
    count = min(whole_number(fields.get("count"), "count", 0), MOST_VARIANTS)
    sides: Sides = [{} for _ in range(count)]
    for field, text in fields.items():
        found = CHANGE_FIELD.fullmatch(field)
        if found and int(found[1]) < count and found[2] in CHANGEABLE:
            sides[int(found[1])][found[2]] = text
    return sides


def _sides_of_question(console: Console, model_id: str, question: str) -> Sides:
    if question not in questions.QUESTIONS:
        raise BadRequest(
            Message("question must be one of {questions}.", questions=list(questions.QUESTIONS)),
            "question",
        )
    model = console.catalog.usable(model_id)
    return [
        {name: controls.text_of(value) for name, value in changes.items()}
        for changes in questions.variants_for(question, console.workspace, model)
    ]


def _chosen_sides(console: Console, fields: dict[str, str]) -> Sides:
    """Another question or model starts the variants anew, even before the page has drawn them."""
    model_id = fields.get("model", "")
    question = fields.get("question", "")
    drawn_for = fields.get("variants-for")
    if drawn_for and drawn_for != f"{question} {model_id}":
        return _sides_of_question(console, model_id, question)
    return _sides_in(fields)


def _edited(console: Console, model_id: str, fields: dict[str, str]) -> Sides:
    """After the user's last press: a change or a variant, added or removed."""
    sides = []
    for position, side in enumerate(_chosen_sides(console, fields)):
        added = fields.get(f"add-{position}", "")
        if added in CHANGEABLE:
            saved = variants.with_model(console.settings.of(model_id), model_id)
            side.setdefault(added, controls.text_of(getattr(saved, added)))
        if fields.get("remove") != str(position):
            sides.append(
                {n: t for n, t in side.items() if fields.get("remove") != f"{position}-{n}"}
            )
    if flag(fields, "add"):
        sides.append({})
    return sides[:MOST_VARIANTS]


def _setup(
    console: Console, model_id: str, question: str, picked: Picked, sides: Sides | None = None
) -> Context:
    workspace = console.workspace
    model = console.catalog.usable(model_id)
    if question not in questions.offered(workspace, model):
        question = questions.first(workspace, model)
    if sides is None:
        sides = _sides_of_question(console, model_id, question)
    models = [one.id for one in questions.generating(workspace)]
    found = controls.found_choices(console, model_id) | {"model": models}
    relevance = Relevance(console, model_id)
    query = {"model": model_id, "question": question, "request": picked.requests}
    if picked.conversation is not None:
        query["conversation"] = str(picked.conversation)
    return workload_form.offer(console, model_id, picked) | {
        "address": f"/compare?{urlencode(query, doseq=True, errors='replace')}",
        "models": models,
        "chosen": model_id,
        "questions": questions.offered(workspace, model),
        "question": question,
        "sides": [
            [controls.control(WithModel, name, text, found) for name, text in side.items()]
            for side in sides
        ],
        "changeable": {
            name: option for name, option in CHANGEABLE.items() if relevance.suits_model(name)
        },
        "engines": workspace.engines.for_local_models(),
        "can_add": len(sides) < MOST_VARIANTS,
    }


def _likeliest_model(request: Request, picked: Picked) -> str | None:
    console = console_of(request)
    log = console.workspace.requests
    models = [model.id for model in questions.generating(console.workspace)]
    replayed = None
    if picked.conversation is not None:
        replayed = console.workspace.conversations.get(picked.conversation)[0].model
    wishes = [
        request.query_params.get("model"),
        replayed,
        *(log.get(number, with_body=False).request.model for number in picked.requests[:1]),
        *(status.id for status in console.loaded_models()),
        *(run.model for run in console.workspace.runs.newest(1)),
    ]
    return next((one for one in wishes + models if one in models), None)


def listing(request: Request) -> Context:
    return {"trials": console_of(request).trials.newest()}


def first_form(request: Request) -> Context:
    picked = workload_form.picked_in(request.query_params)
    model_id = _likeliest_model(request, picked)
    if model_id is None:
        return {"models": []}
    question = request.query_params.get("question", "")
    return _setup(console_of(request), model_id, question, picked) | {"minutes": DEFAULT_MINUTES}


async def next_form(request: Request) -> Response:
    console = console_of(request)
    async with workload_form.with_upload(request) as form:
        fields = text_fields(form)
        picked = workload_form.picked_in(form)
    model_id = fields.get("model", "")
    question = fields.get("question", "")

    def respond() -> Response:
        sides = _edited(console, model_id, fields)
        context = _setup(console, model_id, question, picked, sides)
        return render(request, "parts/compare_setup.html", context)

    return await asyncio.to_thread(respond)


def _comparison(console: Console, form: FormData) -> Comparison:
    fields = text_fields(form)
    bench = console.bench(fields.get("model", ""))
    specs = [line.strip() for line in fields.get("variants", "").splitlines() if line.strip()]
    if not specs:
        sides = _chosen_sides(console, fields)
        if any(side.get("engine", "-").strip() == "" for side in sides):
            raise BadRequest(Message("Type the version to compare with, such as 0.7.0."))
        if any(side.get("model") == "" for side in sides):
            raise BadRequest(Message("Choose the model to compare with."))
        specs = [variants.from_saved(side) for side in sides]
    repeats = whole_number(fields["repeats"], "repeats", 0) if fields.get("repeats") else None
    minutes = workload_form.minutes_in(fields) if repeats is None else None
    workload = workload_form.workload_of(bench, form)
    return Comparison(bench, workload, specs, repeats, minutes, installs_releases=True)


async def estimate(request: Request) -> Response:
    """What stands in the way of the comparison, or how long it will take."""

    def respond(form: FormData) -> Response:
        try:
            plan = _comparison(console_of(request), form)
            context: Context = {"plan": plan, "seconds": plan.expected_seconds()}
        except ConsoleError as error:
            context = {"obstacle": error.message}
        return render(request, "parts/estimate.html", context)

    async with workload_form.with_upload(request) as form:
        return await asyncio.to_thread(respond, form)


async def compare(request: Request) -> Response:
    async with workload_form.with_upload(request) as form:
        return await start_trial(request, lambda: _comparison(console_of(request), form))


def tune_form(request: Request) -> Context:
    console = console_of(request)
    model = console.bench(request.query_params.get("model", "")).model
    picked = workload_form.picked_in(request.query_params)
    return workload_form.offer(console, model.id, picked) | {
        "chosen": model.id,
        "minutes": tuning.DEFAULT_MINUTES,
        "bound": BOUND_KL,
    }


async def tune(request: Request) -> Response:
    async with workload_form.with_upload(request) as form:
        fields = text_fields(form)

        def plan() -> tuning.Tuning:
            bench = console_of(request).bench(fields.get("model", ""))
            workload = workload_form.workload_of(bench, form)
            minutes = workload_form.minutes_in(fields)
            return tuning.Tuning(bench, workload, fields.get("goal", ""), minutes)

        return await start_trial(request, plan)


routes = [
    Route("/compare", page("compare.html", listing, first_form)),
    Route("/compare", compare, methods=["POST"]),
    Route("/compare/form", next_form, methods=["POST"]),
    Route("/compare/estimate", estimate, methods=["POST"]),
    Route("/tune", page("tune.html", lambda request: {}, tune_form)),
    Route("/tune", tune, methods=["POST"]),
]
