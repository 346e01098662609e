"""Follow trials, read their reports, and apply what they found."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from ...backend.console import Console
from ...backend.errors import Conflict
from ...backend.lab import export, wording, workload
from ...backend.lab.diagnose import Diagnosis, settings_of_request
from ...backend.lab.measures import MEASURES
from ...backend.lab.trials import TrialPlan
from ...backend.lab.variants import spell_changes
from ...backend.messages import Message
from ...backend.settings.options import describe
from ...backend.store.tables import Trial
from ..inputs import console_of, flag, read_form, whole_number
from ..rendering import Context, attachment, done, link, page


async def start_trial(request: Request, make_plan: Callable[[], TrialPlan]) -> Response:
    trial = await console_of(request).start_trial(await asyncio.to_thread(make_plan))
    return done(request, f"/trials/{trial.id}")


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


def _model_to_fix(trial: Trial) -> str:
    return str((trial.result or {}).get("fix_model", trial.model))


def _fix(trial: Trial) -> dict[str, Any]:
    """What a diagnosis or a tuning would save. Another checkpoint is no setting."""
    result = trial.result or {}
    found = result.get("fix") or result.get("changes") or {}
    return {name: value for name, value in found.items() if name != "model"}


def _offers(console: Console, result: dict[str, Any]) -> list[Context]:
    """The variants that can be applied, the better one first."""
    offers = []
    for position, side in enumerate(result.get("variants", [])):
        if "changes" not in side or side["error"]:
            continue
        saved = console.settings.of(side["model"]).model_dump()
        changes = {name: (saved[name], value) for name, value in side["changes"].items()}
        offer = {
            "position": position,
            "label": side["label"],
            "model": side["model"],
            "is_better": position == result["better"],
            "unsaved": {name: pair for name, pair in changes.items() if pair[0] != pair[1]},
        }
        if offer["unsaved"] or offer["is_better"]:
            offers.append(offer)
    return sorted(offers, key=lambda offer: not offer["is_better"])


def one(request: Request) -> Context:
    console, trial = console_of(request), _trial(request)
    fix, saved = _fix(trial), console.settings.of(_model_to_fix(trial))
    job = console.jobs.running("trial", str(trial.id))
    return {
        "trial": trial,
        "result": trial.result,
        "job": job,
        "clock": console.trial_clocks.get(trial.id),
        "measures": MEASURES,
        "wording": wording,
        "spell_changes": spell_changes,
        "offers": _offers(console, trial.result or {}),
        "fix": describe({name: "off" if value is None else value for name, value in fix.items()}),
        "fixed": all(getattr(saved, name) == value for name, value in fix.items()),
    }


def download(request: Request) -> Response:
    trial, with_prompts = _trial(request), flag(request.query_params, "prompts")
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


async def apply(request: Request) -> Response:
    console, trial = console_of(request), await asyncio.to_thread(_trial, request)
    model_id, changes = _model_to_fix(trial), _fix(trial)
    if trial.kind == "comparison" and trial.result:
        chosen = (await read_form(request)).get("variant")
        position = whole_number(chosen, "variant", 0) if chosen else trial.result.get("better", -1)
        side = dict(enumerate(trial.result["variants"])).get(position, {})
        model_id, changes = side.get("model", model_id), side.get("changes", {})
    if not changes:
        raise Conflict(Message("This trial found nothing to change."))
    if trial.kind == "diagnosis":
        note = Message("The fix from diagnosis {number}.", number=trial.id)
    else:
        note = Message("Applied from trial {number}.", number=trial.id)
    await console.change_settings(model_id, changes, note)
    if trial.kind == "diagnosis" or console.settings_of(model_id).pending:
        await console.operate("reload", model_id)
    return done(request, link("/settings", model=model_id))


async def delete(request: Request) -> Response:
    await asyncio.to_thread(console_of(request).trials.delete, request.path_params["id"])
    return done(request, "/compare")


routes = [
    Route("/requests/{id:int}/diagnose", diagnose, methods=["POST"]),
    Route("/trials/{id:int}", page("trial.html", one)),
    Route("/trials/{id:int}/report.md", download),
    Route("/trials/{id:int}/report.json", download),
    Route("/trials/{id:int}/apply", apply, methods=["POST"]),
    Route("/trials/{id:int}/delete", delete, methods=["POST"]),
]
