"""The running console: its parts, joined, and the actions that the pages and the API share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from .cache.disk import DiskCache, Folder
from .catalog import downloads, in_use
from .catalog.catalog import DOWNLOADED
from .client.agents import Window
from .common.changes import Changes
from .common.jobs import Job, Jobs, Progress
from .common.validation import HAS_NUL, has_nul
from .conversation.turns import Conversation
from .errors import (
    BadRequest,
    Conflict,
    ConsoleError,
    DoesNotFit,
    InvalidSetting,
    StoreUnavailable,
    about_field,
)
from .gateway.gateway import Gateway
from .gateway.names import Named
from .gateway.record import add_to_totals, store_texts
from .home import is_locked
from .hub import preview
from .lab.running.bench import TrialBench
from .lab.running.clock import Clock
from .lab.trials import TrialPlan, Trials
from .log import backlog, losses
from .log.housekeeping import Housekeeping
from .log.retention import Retention
from .machines.states import States
from .notices.notices import Notices
from .notices.recorder import Recorder
from .planning import fit, memory, split
from .planning.budget import Purpose
from .planning.forecast import Outlook
from .planning.launch import SIZE_SETTINGS, Launch
from .process import children
from .process.activity import Activity
from .protocols import conversation_of
from .settings.profiles import loss_of_profiles
from .settings.saved import CONSOLE, DEFAULTS
from .settings.schema import ModelSettings
from .store import upkeep, usage
from .store.requests import MAX_ID
from .store.tables import Run, Trial
from .store.writer import Writer
from .supervisor.missing_models import MissingModels
from .supervisor.monitor import Monitor
from .supervisor.status import ModelStatus, snapshot
from .supervisor.supervisor import Supervisor, outcome
from .wire.messages import Message
from .workspace import Workspace


@dataclass(frozen=True)
class SettingsView:
    saved: dict[str, Any]
    running: dict[str, Any] | None
    notes: dict[str, str]
    # Saved since the worker started, and waiting for a reload.
    pending: list[str]


class Console:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.settings = workspace.settings
        self.catalog = workspace.catalog
        self.trials = Trials(workspace.database)
        self.trial_clocks: dict[int | None, Clock] = {}
        self.changes = Changes()
        self.jobs = Jobs(self.changes)
        self.writer = Writer(workspace.database, self.changes.notify)
        self.cache = DiskCache(workspace.home.cache, self.writer)
        self._activity = activity = Activity(workspace.home)
        self.supervisor = Supervisor(
            workspace, self.writer, self.changes, self.jobs, self.cache, activity
        )
        self.gateway = Gateway(workspace, self.supervisor, self.writer, self.cache, activity)
        self.monitor = Monitor(self.supervisor, self.writer)
        self.retention = Retention(workspace, self._forget_requests)
        self._housekeeping = Housekeeping(
            workspace, self.writer, self.cache, self.supervisor, self.retention
        )
        self.gateway.on_body = self._housekeeping.count_body
        self.missing = MissingModels(workspace, self.supervisor)
        self.machine_states = States()
        self.notices = Notices(workspace, self.supervisor)
        self._recorder = Recorder(self.supervisor, self.writer, activity)
        self.gateway.on_end = self._recorder.note_end

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await asyncio.to_thread(memory.default_limit)  # on a Mac, a child process is asked
        self._recover()
        days = self.settings.console.retention_days
        self.cache.lost_at = self.gateway.misses.restore(days, self.workspace.requests)
        tasks = [asyncio.create_task(part.run()) for part in (self.monitor, self._housekeeping)]
        tasks.append(asyncio.create_task(self._recorder.run()))
        tasks.append(asyncio.create_task(self.gateway.end_revoked()))
        tasks.append(await backlog.begin(self.workspace))
        for model_id, saved in self.settings.by_model.items():
            if saved.pinned and model_id in self.catalog.models:
                self.supervisor.slot(model_id).load()
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await self.gateway.close()
            await asyncio.gather(self.supervisor.close(), self.jobs.close())
            await children.stop_strays()
            self.monitor.save()
            await self.writer.close()
            self.workspace.database.engine.dispose()  # which folds the WAL into the one file
            if self.settings.console.store_bodies:
                self.gateway.misses.save(self.cache.lost_at)
            self._activity.close()

    def _recover(self) -> None:
        """Close what the last console left open. It is queued first, so no new request is touched."""
        workspace = self.workspace

        def recover(db: Connection) -> None:
            for request_id in upkeep.mark_interrupted(db):
                stored = workspace.requests.get(request_id)
                stored.request.status = "interrupted"
                stored.request.error = upkeep.INTERRUPTED
                conversation = Conversation()
                if stored.body:
                    conversation = conversation_of(stored.request.route, stored.body)
                store_texts(db, stored.request, conversation.latest_texts(), None)
                add_to_totals(db, stored.request, None)

        with contextlib.suppress(StoreUnavailable):  # then the next start does it
            keys = workspace.keys.all()
            self.writer.submit(lambda db: usage.assign_key_ids(db, keys))
        self.writer.submit(recover)
        workspace.copies.remove_leftovers()
        workspace.engines.remove_leftovers()
        workspace.home.remember_model_dirs(self.catalog.model_dirs)

    def _forget_requests(self, request_ids: list[int]) -> None:
        self.gateway.misses.forget(request_ids)
        self.changes.notify()

    def erase_deleted(self) -> None:
        """Apply the log's limits now, and erase what has been deleted from the database's file."""
        self.retention.hurry()
        self._housekeeping.wake.set()

    async def operate(self, action: str, model_id: str, force: bool = False) -> asyncio.Task[None]:
        """Start a `load`, `unload` or `reload`. An unknown model raises at once.

        With `force`, an unload does not wait for the requests in flight.
        """
        if action == "unload":
            if model_id not in self.supervisor.slots:
                await asyncio.to_thread(self.catalog.get, model_id)
            return self.supervisor.unload(model_id, force)
        if action == "load":
            return await self.supervisor.load(model_id)
        return await self.supervisor.reload(model_id)

    def status_of(self, model_id: str) -> ModelStatus:
        slot = self.supervisor.slots.get(model_id)
        return snapshot(slot) if slot else ModelStatus(model_id)

    def statuses(self) -> list[ModelStatus]:
        """Of each model that has been asked for since the console started."""
        return [snapshot(slot) for slot in self.supervisor.slots.values()]

    def loaded_models(self) -> list[ModelStatus]:
        """Those that have a worker, which may be starting or stopping."""
        return [status for status in self.statuses() if status.run]

    def dismiss_error(self, model_id: str) -> None:
        if model_id in self.supervisor.slots:
            self.supervisor.slots[model_id].forget_error()

    def runs(self, limit: int, model_id: str = "", before_id: int = MAX_ID) -> list[Run]:
        """Newest first."""
        rows = self.workspace.runs.newest(limit, model_id, before_id)
        latest = self._latest_runs()
        return [latest.get(row.id, row) for row in rows]

    def loaded_runs(self, limit: int, model_id: str) -> list[Run]:
        """Those that became ready, newest first."""
        latest = self._latest_runs()
        rows = self.workspace.runs.newest_loaded(limit, model_id)
        return [latest.get(row.id, row) for row in rows]

    def run(self, run_id: int) -> Run:
        return self._latest_runs().get(run_id) or self.workspace.runs.get(run_id)

    def _latest_runs(self) -> dict[int, Run]:
        """A live run is ahead of the database, and so is one that has just ended."""
        slots = list(self.supervisor.slots.values())
        return {run.row.id: run.row for slot in slots for run in (slot.run, slot.last_run) if run}

    def outlook(self, model_id: str, settings: ModelSettings | None = None) -> Outlook:
        """Under the saved settings, unless others are given. It reads the disk."""
        if self.catalog.server_of(model_id):
            raise BadRequest(
                Message(
                    "{model} is on an attached server, whose memory the console neither forecasts "
                    "nor limits.",
                    model=model_id,
                ),
                "model",
            )
        launch = self.workspace.planner.plan(model_id, settings or self.settings.of(model_id))
        slot = self.supervisor.slots.get(model_id)
        run = slot.run if slot else None
        cache_bytes = 0
        if run and run.worker.launch.asked.at_load() == launch.asked.at_load():
            cache_bytes = run.cache_bytes or 0
        room = self.supervisor.room.most_for_rank(launch)
        most = launch.hot_cache_bytes(self.supervisor.limit()) * launch.settings.prefix_cache
        if launch.runs_loop and launch.settings.hot_cache_gb is None:
            most = 0
        return Outlook(self.supervisor.forecast(launch), room, cache_bytes, int(most))

    def window_of(self, named: Named) -> Window:
        """It reads the disk."""
        model = named.model
        if not model.chats:
            raise BadRequest(Message("{model} is not a model that chats.", model=model.id), "model")
        settings = self.settings.of(model.id).under_profile(named.values)
        if model.is_attached:
            told = settings.context_length or model.context_length
            return Window.of_server(told, settings.max_tokens, model.kind == "vision")
        slot = self.supervisor.slots.get(model.id)
        # What is saved may be waiting for a reload.
        in_effect = slot.run.worker.launch.asked if slot and slot.run else settings
        context = in_effect.context_length or model.context_length
        fitting = self.outlook(model.id, in_effect).longest
        if not fitting:
            raise DoesNotFit(
                Message("{model} does not fit under the memory limit.", model=model.id), "model"
            )
        return Window.of(context, fitting, settings.max_tokens, model.kind == "vision")

    def settings_of(self, scope: str) -> SettingsView:
        saved = self.settings.in_scope(scope).model_dump()
        if scope == CONSOLE:
            return SettingsView(saved, saved, {}, [])
        slot = self.supervisor.slots.get(scope)
        if slot is None or slot.run is None or slot.run.row.ready_at is None:
            return SettingsView(saved, None, {}, [])
        row = slot.run.row
        pending = [name for name, value in row.asked.items() if saved[name] != value]
        notes = row.notes | dict.fromkeys(pending, Message("Saved, and in effect after a reload."))
        adapter = slot.run.worker.launch.adapter
        if adapter and "adapter" not in pending and adapter.has_changed():
            pending.append("adapter")
            notes["adapter"] = Message("Its files have changed, and are read at the next reload.")
        if saved["thinking"] == "forced" and not slot.run.worker.launch.runs_loop:
            notes["thinking"] = Message(
                "The engine {engine} cannot be made to open its reasoning.", engine=row.engine
            )
        return SettingsView(saved, saved | row.settings, notes, pending)

    async def change_settings(self, scope: str, changes: Mapping[str, Any], note: str = "") -> None:
        """All of the changes are saved, or none."""
        await asyncio.to_thread(self._check_and_save, scope, changes, note)
        if scope == CONSOLE:
            limits = self.settings.console.cache_limits()
            for run in self.supervisor.runs():
                run.tell(limits)
                run.worker.stalls.seconds = self.settings.console.stall_seconds
            self.supervisor.room.share_out()
            await asyncio.to_thread(self.cache.trim, limits)
            self.erase_deleted()
        else:
            self.jobs.dismiss_failure("conversion", scope)
            if self.status_of(scope).is_attached and self.settings_of(scope).pending:
                # There is nothing to reload, so the next request simply begins a new run.
                self.supervisor.slot(scope).unload(Message("settings changed"))
        self.cache.forget_write_problem()
        await self.supervisor.drop_stale_errors()
        self.changes.notify()

    async def save_and_reload(self, model_id: str, changes: Mapping[str, Any], note: str) -> None:
        """The reload is only started, and only if the running model needs one."""
        await self.change_settings(model_id, changes, note)
        if self.settings_of(model_id).pending:
            await self.operate("reload", model_id)

    async def apply_advice(self, notice_id: str) -> None:
        notice = await asyncio.to_thread(self.notices.get, notice_id)
        if not notice.advised:
            raise Conflict(Message("This notice advises no setting, so there is none to apply."))
        note = Message("Applied from a notice: {notice}", notice=notice.message)
        await self.save_and_reload(notice.model, notice.advised, note)

    def loss_of(self, scope: str, changes: Mapping[str, Any]) -> Message | None:
        """What saving these changes would delete."""
        if scope != CONSOLE:
            return loss_of_profiles(self.settings.of(scope).profiles, changes)
        saved = self.settings.console
        return losses.of_saving(saved.changed(changes), saved, self.workspace.database, self.cache)

    def _check_and_save(self, scope: str, changes: Mapping[str, Any], note: str) -> None:
        for name, value in changes.items():
            if scope == CONSOLE and name in ModelSettings.options:
                raise InvalidSetting(
                    Message("{name} is a setting of a model: add ?model=ID.", name=name), name
                )
            if has_nul(value):
                raise InvalidSetting(about_field(name, HAS_NUL), name)
        with self.settings.saving:
            if scope == CONSOLE:
                self.settings.save(scope, self.settings.console.changed(changes), note)
            else:
                self._save_for_model(scope, changes, note)
        if changes.keys() & {"kind", "pooling", "engine"}:
            self.catalog.scan()

    def _save_for_model(self, model_id: str, changes: Mapping[str, Any], note: str) -> None:
        model = self.missing.get(model_id)
        saved = self.settings.of(model_id)
        settings = saved.changed(changes)
        gone = set(self.missing.all())
        server = self.catalog.server_of(model_id)
        if server:  # which is not asked, since it may be down
            fit.check_attached(settings, model_id, server)
        elif model_id not in gone:
            launch = self.workspace.planner.plan(model_id, settings)
            # Not a part of the plan, so that what is already saved holds up no other change.
            changed = settings.differences(saved).keys()
            if changed & {"weight_bits", "weight_group_size"}:
                fit.check_weight_groups(settings, model)
            if launch.machines and changed & set(SIZE_SETTINGS):
                split.check_shares(launch, self.supervisor.limit())
        gone -= self.missing.loaded()
        self.settings.check_aliases(model_id, settings, list(self.catalog.models), gone)
        self.settings.release_aliases(settings.aliases, model_id)
        self.settings.save(model_id, settings, note)

    async def forget_model(self, model_id: str) -> None:
        """Drop all that is kept for a model that is no longer on disk, except its history."""
        await asyncio.to_thread(self.missing.get, model_id)
        if await asyncio.to_thread(self.catalog.is_on_disk, model_id):
            if self.catalog.server_of(model_id):
                raise Conflict(
                    Message(
                        "Its server still lists {model}, so it cannot be forgotten.", model=model_id
                    )
                )
            raise Conflict(
                Message("{model} is still on disk, so it cannot be forgotten.", model=model_id)
            )
        await outcome(self.supervisor.unload(model_id))
        await self.change_settings(model_id, DEFAULTS.model_dump(), Message("Forgotten."))
        await self.clear_cache(model_id)
        for copy in await asyncio.to_thread(self.workspace.copies.all):
            if copy.model == model_id:
                await self.delete_copy(copy.name)
        self.supervisor.forget(model_id)
        self.supervisor.learning.forget(model_id)
        self.changes.notify()

    def _open_cache_names(self) -> set[str]:
        return {name for run in self.supervisor.runs() for name in run.worker.launch.cache_names()}

    def usable_cache_names(self) -> set[str]:
        """The cache folders that some model's saved or running settings would read."""
        names = self._open_cache_names()
        for model_id in {folder.model for folder in self.cache.usage()[1] if folder.model}:
            if model_id in self.catalog.models:
                with contextlib.suppress(ConsoleError):  # then nothing of it is usable
                    launch = self.workspace.planner.plan(model_id, self.settings.of(model_id))
                    if launch.settings.prefix_cache and launch.settings.ssd_cache:
                        names.update(launch.cache_names())
        return names

    async def clear_cache(self, model_id: str | None = None, unusable_only: bool = False) -> None:
        def chosen_folders() -> list[Folder]:
            folders = self.cache.usage(fresh=True)[1]
            kept = self.usable_cache_names() if unusable_only else set()
            return [f for f in folders if model_id in (None, f.model) and f.name not in kept]

        if not unusable_only:
            runs = [run for run in self.supervisor.runs() if model_id in (None, run.row.model)]
            await asyncio.gather(*(run.worker.clear_ram_cache() for run in runs))
        names = [folder.name for folder in await asyncio.to_thread(chosen_folders)]
        open_folders = self._open_cache_names()
        await asyncio.to_thread(self.cache.clear, names, open_folders)
        self.cache.forget_write_problem()
        self.changes.notify()

    def start_download(self, name: str, force: bool = False) -> Job:
        """Unless it is forced, the job fails at once for a model that cannot be served here."""
        model_id = downloads.hub_id(name)
        folder = self.workspace.home.models

        async def fetch(progress: Progress) -> None:
            if not force:
                progress(Message("Asking Hugging Face"), None)
                await preview.check_before_download(model_id, folder, self.settings)
            try:
                await downloads.download(
                    model_id, folder, progress, self.settings.console.stall_seconds
                )
            finally:
                await asyncio.to_thread(self.catalog.scan)

        return self.jobs.start("download", model_id, fetch)

    async def delete_model(self, model_id: str) -> None:
        model = await asyncio.to_thread(self.catalog.get, model_id)
        if model.source != DOWNLOADED:
            raise Conflict(
                Message("{model} was not downloaded by the console, so it stays.", model=model_id)
            )
        users = [run for run in self.supervisor.runs() if model.path in run.worker.launch.folders]
        if users or self.jobs.running("download", model_id):
            raise Conflict(
                Message(
                    "{model} is in use. Unload it, or cancel its download, first.", model=model_id
                )
            )
        adapted = [
            name for name in self.catalog.models if self.settings.of(name).adapter == model_id
        ]
        if adapted:
            raise Conflict(
                Message(
                    "The saved settings of {models} name this adapter. Change them first.",
                    models=adapted,
                )
            )
        folder = self.workspace.home.models
        with in_use.unused(model):
            await asyncio.to_thread(downloads.delete, str(model.path.relative_to(folder)), folder)
        await self.clear_cache(model_id)
        await asyncio.to_thread(self.catalog.scan)
        self.supervisor.forget(model_id)
        self.jobs.dismiss_failure("download", model_id)
        self.changes.notify()

    async def delete_copy(self, name: str) -> None:
        for run in self.supervisor.runs():
            if run.worker.launch.weights == self.workspace.home.quantized / name:
                raise Conflict(
                    Message(
                        "{model} is running on this copy. Unload it first.", model=run.row.model
                    )
                )
        if is_locked(self.workspace.home.trial_lock):
            raise Conflict(
                Message("A running trial may need this copy. Wait for it, or cancel it.")
            )
        needing = await asyncio.to_thread(self.workspace.models_that_need, name)
        if needing:
            raise Conflict(
                Message(
                    "The saved settings of {models} need this copy, and the next load would make "
                    "it again. Change weight_bits there first.",
                    models=needing,
                )
            )
        await asyncio.to_thread(self.workspace.copies.delete, name)
        self.changes.notify()

    def bench(self, model_id: str) -> TrialBench:
        async def make_room(launch: Launch, free_bytes: int) -> None:
            async with self.supervisor.room_for(launch, Purpose.TRIAL):
                await self.supervisor.room.free_from_caches(free_bytes)

        return TrialBench(self.workspace, model_id, make_room)

    async def start_trial(self, plan: TrialPlan) -> Trial:
        trial = await asyncio.to_thread(self.trials.create, plan)

        async def run(progress: Progress) -> None:
            self.trial_clocks[trial.id] = plan.bench.clock
            try:
                await self.trials.run(trial, plan, lambda step: progress(step, None))
            finally:
                del self.trial_clocks[trial.id]

        self.jobs.start("trial", str(trial.id), run)
        return trial

    async def reset_timings(self, run_id: int) -> None:
        row = await asyncio.to_thread(self.run, run_id)
        row.stages = {}
        self.writer.put(row)
        await self.writer.flush()
