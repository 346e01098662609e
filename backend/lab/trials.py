"""Run a comparison or a diagnosis, and keep it."""

import asyncio
import contextlib
import importlib.metadata
import os
import platform
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy.orm import defer
from sqlmodel import col, select

from ..errors import NotFound, StoreUnavailable, message_of
from ..macos import stay_awake
from ..messages import Message
from ..planning import memory
from ..store.database import Database
from ..store.requests import MAX_ID
from ..store.tables import Trial
from .bench import StartOver
from .compare import Comparison
from .diagnose import Diagnosis
from .tune.search import Tuning

TrialPlan = Comparison | Diagnosis | Tuning
SAVE_SECONDS = 0.3


class Trials:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, plan: TrialPlan) -> Trial:
        trial = Trial(
            kind=plan.kind,
            model=plan.bench.model.id,
            title=plan.title,
            created_at=time.time(),
            status="running",
            pid=os.getpid(),
        )
        with self._database.writing() as session:
            session.add(trial)
        return trial

    async def run(self, trial: Trial, plan: TrialPlan, on_step: Callable[[Message], None]) -> None:
        """Ends with the trial's status and result set, and stored if the database allows."""

        def say(step: Message) -> None:
            trial.steps = [*trial.steps, step]
            on_step(step)

        def announce(step: Message) -> None:
            trial.announcements = [*(trial.announcements or []), len(trial.steps)]
            say(step)

        plan.bench.say = say
        plan.bench.announce = announce
        if plan.workload.note:
            say(plan.workload.note)
        saver = asyncio.create_task(self._save_steps(trial))
        try:
            with stay_awake():
                async with plan.bench.reserved():
                    while trial.result is None:
                        with contextlib.suppress(StartOver):
                            trial.result = await plan.run() | _circumstances(trial, plan)
            trial.status = "done"
        except asyncio.CancelledError:
            trial.status = "cancelled"
            raise
        except Exception as error:
            trial.status = "failed"
            trial.error = message_of(error)
            raise
        finally:
            saver.cancel()
            try:
                await asyncio.to_thread(self._save, trial)
            except StoreUnavailable as error:
                on_step(Message("The result was not stored. {cause}", cause=error.message))

    async def _save_steps(self, trial: Trial) -> None:
        saved = 0
        while True:
            if len(trial.steps) > saved:
                saved = len(trial.steps)
                with contextlib.suppress(StoreUnavailable):  # the end is saved again
                    await asyncio.to_thread(self._save, trial)
            await asyncio.sleep(SAVE_SECONDS)

    def _save(self, trial: Trial) -> None:
        with self._database.writing() as session:
            session.merge(trial)

    def newest(self, limit: int = 100) -> list[Trial]:
        query = select(Trial).order_by(col(Trial.id).desc()).limit(limit)
        with self._database.session() as session:
            trials = list(session.exec(query.options(defer(Trial.result))))  # type: ignore[arg-type]
        return list(map(_with_true_status, trials))

    def get(self, trial_id: int) -> Trial:
        with self._database.session() as session:
            trial = session.get(Trial, trial_id) if 0 < trial_id < MAX_ID else None
        if trial is None:
            raise NotFound(Message("There is no trial {number}.", number=trial_id))
        return _with_true_status(trial)

    def delete(self, trial_id: int) -> None:
        trial = self.get(trial_id)
        with self._database.writing() as session:
            session.delete(session.merge(trial))


def _with_true_status(trial: Trial) -> Trial:
    """One whose process has gone, or is a later one with the same id, was interrupted."""
    if trial.status == "running":
        try:
            alive = psutil.Process(trial.pid).create_time() < trial.created_at + 2
        except psutil.Error:
            alive = False
        if not alive:
            trial.status = "interrupted"
    return trial


def _circumstances(trial: Trial, plan: TrialPlan) -> dict[str, Any]:
    model, workload = plan.bench.model, plan.workload
    command, *options = plan.arguments()
    for folder in plan.bench.workspace.catalog.model_dirs:
        # A report is for pasting, and need not give the user's name away.
        if folder.is_relative_to(Path.home()):
            options += ["--model-dir", f"~/{folder.relative_to(Path.home())}"]
        else:
            options += ["--model-dir", str(folder)]
    return {
        "id": trial.id,
        "kind": trial.kind,
        "model": model.id,
        "fingerprint": plan.bench.fingerprint,
        "workload": {
            "title": workload.title,
            "items": len(workload.items),
            "private": workload.private,
            "note": workload.note,
            "logged": "--request" in workload.arguments,
        },
        "switched_off": plan.bench.alignment.switched_off,
        "memory_method": memory.METHOD,
        "machine": {
            "system": platform.platform(),
            "cores": os.cpu_count(),
            "memory_bytes": memory.of_machine()[1],
            "console": importlib.metadata.version("mlx-console"),
        },
        "command": shlex.join(
            ["mlx-console", command, "--model", model.id, *workload.arguments, *options]
        ),
        "steps": trial.steps,
    }
