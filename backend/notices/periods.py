"""A model's past, cut wherever something that it ran with changed."""

import math
from dataclasses import dataclass, field
from typing import Any

from sqlmodel import col, select

from ..settings.saved import DEFAULTS
from ..settings.schema import ModelSettings
from ..store.database import Database
from ..store.tables import Revision, Run

MOST_RUNS = 200
MOST_REVISIONS = 200
# A request that has its model loaded arrives before the run starts, by at most this.
LONGEST_WAIT_SECONDS = 3600
# These only cut a reply short or cut its repeats out, and it is flagged all the same.
CUTTING = ("max_tokens", "stop_loops", "rescue_loops")
REPLY_SETTINGS = [name for name in ModelSettings.reply_defaults() if name not in CUTTING]
# Among a run's packages, the version of an attached server. Not every server tells it.
SERVER = "server"
# What an engine brings with it. Each is named as a change only if the engine's name stayed.
ENGINE_PARTS = ("engine_code", "mlx-vlm", "mlx", SERVER)

Setup = dict[str, Any]
Changes = dict[str, tuple[Any, Any]]


@dataclass
class Period:
    # It begins with a run or a revision, and is named after that.
    name: str
    setup: Setup
    # Its requests arrived between these times, and were served by these runs.
    since: float
    until: float = math.inf
    runs: dict[int, Run] = field(default_factory=dict)
    begins_with_run: bool = True


def setup_at_load(asked: dict[str, Any]) -> Setup:
    """An option whose parent is off counts as its default, and so does one that was added later."""
    defaults = DEFAULTS.at_load()
    values = defaults | {name: value for name, value in asked.items() if name in defaults}
    settings = DEFAULTS.model_copy(update=values)
    return {name: values[name] if settings.matters(name) else defaults[name] for name in values}


def setup_for_replies(values: dict[str, Any]) -> Setup:
    return {name: values.get(name, getattr(DEFAULTS, name)) for name in REPLY_SETTINGS}


def _setup_of(run: Run) -> Setup:
    packages = {name: run.packages.get(name) for name in ("mlx-vlm", "mlx", SERVER)}
    others = {"weights": run.fingerprint, "engine_code": run.engine_code, "console": run.console}
    return setup_at_load(run.asked) | packages | others


def changes_between(before: Setup, after: Setup) -> Changes:
    changes = {
        name: (before[name], value) for name, value in after.items() if before[name] != value
    }
    if "adapter" in changes:  # it is part of the weights' fingerprint
        changes.pop("weights", None)
    if "engine" in changes:
        return {name: change for name, change in changes.items() if name not in ENGINE_PARTS}
    if before["console"] is None:  # that version did not record it
        changes.pop("engine_code", None)
    if not (before[SERVER] and after[SERVER]):
        changes.pop(SERVER, None)
    return changes


def are_in_effect(changes: Changes, setup: Setup) -> bool:
    """A server that no longer tells its version is taken to have kept it."""
    known = changes.keys() if setup[SERVER] else changes.keys() - {SERVER}
    return all(setup[name] == changes[name][1] for name in known)


def periods_of(database: Database, model_id: str) -> list[Period]:
    """Newest first. Reloads that changed nothing are in one period."""
    runs = select(Run).where(Run.model == model_id, col(Run.ready_at).is_not(None))
    revisions = select(Revision).where(Revision.scope == model_id)
    with database.session() as session:
        events: list[Run | Revision] = [
            *session.exec(runs.order_by(col(Run.id).desc()).limit(MOST_RUNS)),
            *session.exec(revisions.order_by(col(Revision.id).desc()).limit(MOST_REVISIONS)),
        ]
    periods: list[Period] = []
    run, for_replies, saved_at = None, setup_for_replies({}), 0.0
    for event in sorted(events, key=_time_of):
        if isinstance(event, Run):
            run, name = event, f"run-{event.id}"
        elif setup_for_replies(event.values) != for_replies:
            for_replies, saved_at = setup_for_replies(event.values), event.created_at
            name = f"revision-{event.id}"
        else:
            continue
        if run is None:
            continue
        setup = _setup_of(run) | for_replies
        if not periods or periods[-1].setup != setup:
            if periods:
                periods[-1].until = _time_of(event)
            since = max(saved_at, run.started_at - LONGEST_WAIT_SECONDS)
            periods.append(Period(name, setup, since, begins_with_run=event is run))
        periods[-1].runs[run.id] = run
    return periods[::-1]


def _time_of(event: Run | Revision) -> float:
    return event.started_at if isinstance(event, Run) else event.created_at
