"""Start comparisons and diagnoses, follow them, and read their reports."""

import asyncio
import re
from collections.abc import Callable

from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from ...backend.console import Console
from ...backend.errors import BadRequest, Conflict, TooLarge
from ...backend.lab import export, wording, workload, workload_files
from ...backend.lab.bench import TrialBench
from ...backend.lab.compare import Comparison
from ...backend.lab.diagnose import Diagnosis, settings_of_request
from ...backend.lab.measures import MEASURES
from ...backend.lab.trials import TrialPlan
from ...backend.messages import Message
from ...backend.protocols.limits import MAX_BODY_BYTES
from ...backend.settings.options import describe
from ...backend.store.tables import Trial
from ...backend.units import MB
from ..inputs import console_of, read_form, text_fields, whole_number
from ..rendering import Context, attachment, done, link, page

MAX_FORM_BYTES = MAX_BODY_BYTES + MB


def listing(request: Request) -> Context:
    return {"trials": console_of(request).trials.newest()}


def form_choices(request: Request) -> Context:
    console, picked = console_of(request), request.query_params.getlist("request")
    loaded = [run.row.model for run in console.supervisor.runs()]
    if picked:
        first = whole_number(picked[0], "request", 0)
        loaded.insert(0, console.workspace.requests.get(first, with_body=False).request.model)
    return {
        "models": [m.id for m in console.catalog.scan_if_stale() if m.kind in ("text", "vision")],
        "chosen": request.query_params.get("model") or next(iter(loaded), None),
        "picked": ", ".join(picked),
        "engines": [engine.name for engine in console.workspace.engines.all()],
        "repeats": 3,
    }


async def start_trial(request: Request, make_plan: Callable[[], TrialPlan]) -> Response:
    trial = await console_of(request).start_trial(await asyncio.to_thread(make_plan))
    return done(request, f"/trials/{trial.id}")


def _workload(console: Console, bench: TrialBench, form: FormData) -> workload.Workload:
    upload, picked = form.get("file"), re.findall(r"[^\s,]+", str(form.get("requests", "")))
    if isinstance(upload, UploadFile) and upload.filename:
        if picked:
            raise BadRequest(Message("Choose a file or requests from the log, not both."))
        if (upload.size or 0) > MAX_BODY_BYTES:
            raise BadRequest(
                Message(
                    "{file} is too large to upload. Use `mlx-console compare`.",
                    file=upload.filename,
                )
            )
        return workload_files.from_bytes(upload.file.read(), upload.filename)
    if picked:
        ids = [whole_number(text, Message("A request's number"), 0) for text in picked]
        return workload.from_log(console.workspace.requests, ids)
    return workload.built_in(bench.model.context_length)


async def compare(request: Request) -> Response:
    console = console_of(request)
    if whole_number(request.headers.get("content-length"), "content-length", 0) > MAX_FORM_BYTES:
        raise TooLarge(
            Message(
                "A file of more than {mb} MB cannot be uploaded. Use `mlx-console compare`.",
                mb=MAX_BODY_BYTES // MB,
            )
        )
    async with request.form() as form:
        fields = text_fields(form)

        def plan() -> TrialPlan:
            bench = console.bench(fields.get("model", ""))
            specs = [
                line.strip() for line in fields.get("variants", "").splitlines() if line.strip()
            ]
            repeats = whole_number(fields.get("repeats"), "repeats", 3)
            return Comparison(bench, _workload(console, bench, form), specs, repeats)

        return await start_trial(request, plan)


async def diagnose(request: Request) -> Response:
    console, request_id = console_of(request), request.path_params["id"]
    form = await read_form(request)
    workspace = console.workspace

    def plan() -> TrialPlan:
        replayed = workload.from_log(workspace.requests, [request_id])
        model_id = workspace.requests.get(request_id, with_body=False).request.model
        bad = settings_of_request(workspace, model_id, request_id)
        engines = re.findall(r"[^\s,]+", form.get("engines", "")) or None
        symptom = form.get("symptom", "output")
        return Diagnosis(console.bench(model_id), replayed, symptom, bad, engines=engines)

    return await start_trial(request, plan)


def _trial(request: Request) -> Trial:
    return console_of(request).trials.get(request.path_params["id"])


def one(request: Request) -> Context:
    console, trial = console_of(request), _trial(request)
    fix = (trial.result or {}).get("fix") or {}
    saved = console.settings.of(trial.model)
    return {
        "trial": trial,
        "result": trial.result,
        "job": console.jobs.running("trial", str(trial.id)),
        "measures": MEASURES,
        "wording": wording,
        "fix": describe({name: "off" if value is None else value for name, value in fix.items()}),
        "fixed": all(getattr(saved, name) == value for name, value in fix.items()),
    }


def download(request: Request) -> Response:
    trial, with_prompts = _trial(request), "prompts" in request.query_params
    if trial.result is None:
        raise Conflict(
            Message(
                "Trial {number} has no result: it is {status}.",
                number=trial.id,
                status=Message.term(trial.status),
            )
        )
    if request.scope["path"].endswith(".md"):
        return PlainTextResponse(export.as_markdown(trial, with_prompts))
    return JSONResponse(
        export.as_json(trial.result, with_prompts), 200, attachment(f"trial-{trial.id}.json")
    )


async def apply_fix(request: Request) -> Response:
    console, trial = console_of(request), await asyncio.to_thread(_trial, request)
    fix = (trial.result or {}).get("fix")
    if not fix:
        raise Conflict(Message("This trial found nothing to change."))
    await console.change_settings(
        trial.model, fix, Message("The fix from diagnosis {number}.", number=trial.id)
    )
    await console.operate("reload", trial.model)
    return done(request, link("/settings", model=trial.model))


async def delete(request: Request) -> Response:
    await asyncio.to_thread(console_of(request).trials.delete, request.path_params["id"])
    return done(request, "/compare")


routes = [
    Route("/compare", page("compare.html", listing, form_choices)),
    Route("/compare", compare, methods=["POST"]),
    Route("/requests/{id:int}/diagnose", diagnose, methods=["POST"]),
    Route("/trials/{id:int}", page("trial.html", one)),
    Route("/trials/{id:int}/report.md", download),
    Route("/trials/{id:int}/report.json", download),
    Route("/trials/{id:int}/apply", apply_fix, methods=["POST"]),
    Route("/trials/{id:int}/delete", delete, methods=["POST"]),
]
