"""A model's status at one moment, for the pages, the metrics and the API.

They are served on threads while the event loop changes the slot, so they read this copy.
"""

import time
from dataclasses import dataclass, field, replace

from .. import wire
from ..machines.registry import Machine
from ..store.tables import RunFields
from ..wire.messages import Message
from .memory_parts import Part
from .run import LiveRun
from .slot import Slot, State


@dataclass(frozen=True)
class RankStatus:
    machine: Machine
    pid: int | None
    memory_bytes: int | None
    reported: wire.Status


@dataclass(frozen=True)
class ModelStatus:
    """The defaults describe a model that has never been loaded."""

    id: str
    state: State = "unloaded"
    error: Message | None = None
    # Why its last reload was undone.
    rollback: Message | None = None
    active_requests: int = 0
    queued_requests: int = 0
    idle_seconds: float = 0
    last_run: RunFields | None = None
    # The rest is known while it has a worker.
    run: RunFields | None = None
    pid: int | None = None
    context_length: int | None = None
    # On this machine, as the system counts it.
    memory_bytes: int | None = None
    memory_parts: dict[Part, int] | None = None
    reported: wire.Status = field(default_factory=wire.Status)
    ranks: tuple[RankStatus, ...] = ()
    # Why `memory_bytes` is unknown.
    memory_problem: Message | None = None
    # Its memory is then the whole server's, and counts against no limit.
    is_attached: bool = False


def snapshot(slot: Slot) -> ModelStatus:
    run = slot.run
    status = ModelStatus(
        id=slot.id,
        state=slot.state,
        error=slot.error,
        rollback=slot.rollback,
        active_requests=len(slot.active),
        queued_requests=slot.queued,
        idle_seconds=0 if slot.active else time.monotonic() - slot.used_at,
        last_run=_copy_of_row(slot.last_run),
        is_attached=slot.is_attached,
    )
    if run is None:
        return status
    ranks = [RankStatus(rank.machine, rank.pid, rank.memory, rank.status) for rank in run.ranks]
    return replace(
        status,
        run=_copy_of_row(run),
        pid=run.worker.pid,
        context_length=run.worker.launch.context_length,
        memory_bytes=run.memory,
        memory_parts=run.memory_parts(),
        reported=run.worker.status,
        ranks=tuple(ranks),
        memory_problem=run.worker.memory_problem,
    )


def _copy_of_row(run: LiveRun | None) -> RunFields | None:
    if run is None:
        return None
    return RunFields.model_construct(**dict(run.row))
