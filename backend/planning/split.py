"""Whether a model can run on several machines, and what a group does without."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ..common import units
from ..errors import ConsoleError, InvalidSetting
from ..machines.registry import Machine
from ..process.children import run_job
from ..settings.options import as_text
from ..settings.schema import ModelSettings
from ..wire.group import Splits
from ..wire.messages import Message
from . import memory
from .launch import Launch

# Each setting that a group cannot run, with the reason.
LACKING = {
    "w8a8": Message("it replaces layers that the engine has sharded"),
    "adapter": Message("the console does not share out an adapter between ranks"),
    "speculation": Message("the console does not keep drafts in step between ranks"),
}


class Splitter:
    def __init__(self) -> None:
        # By the weights' fingerprint and the job's arguments. A try takes seconds.
        self._tried: dict[tuple[str, ...], Splits] = {}
        self._lock = threading.Lock()

    def across(self, launch: Launch, machines: tuple[Machine, ...]) -> Launch:
        """Raises, naming the setting, if the launch cannot run on these and this machine."""
        _check_engine_and_kind(launch)
        notes = _switched_off(launch.asked)
        splits = self._try(launch, len(machines) + 1)
        if splits.problem:
            raise InvalidSetting(
                Message(
                    "{model} cannot run as {ranks} ranks. {problem}",
                    model=launch.model.id,
                    ranks=len(machines) + 1,
                    problem=splits.problem,
                ),
                "machines",
            )
        launch = replace(launch, machines=machines, share=splits.share)
        return launch.without(notes)

    def _try(self, launch: Launch, ranks: int) -> Splits:
        settings, arguments = launch.settings, ["split", str(launch.model.path), str(ranks)]
        if settings.weight_bits:
            recipe = (settings.weight_bits, settings.weight_mode, settings.weight_group_size)
            arguments += map(str, recipe)
        key = (launch.fingerprint, *arguments)
        if key not in self._tried:
            # On a thread of its own, since the caller's may be running an event loop.
            with self._lock, ThreadPoolExecutor(1) as pool:
                try:
                    if key not in self._tried:
                        self._tried[key] = pool.submit(
                            asyncio.run, run_job(arguments, Splits)
                        ).result()
                except ConsoleError as error:
                    return Splits(problem=error.message)
        return self._tried[key]


def _check_engine_and_kind(launch: Launch) -> None:
    if launch.engine.kind != "builtin":
        raise InvalidSetting(
            Message(
                "Only the built-in engine runs on several machines, and this model's is {engine}.",
                engine=launch.engine.name,
            ),
            "engine",
        )
    if not launch.model.chats:
        raise InvalidSetting(
            Message("{name} does not apply to an embedding model or a reranker.", name="machines"),
            "machines",
        )


def _switched_off(asked: ModelSettings) -> dict[str, Message]:
    """A default is switched off, with a note. Any other value that a group cannot run raises."""
    notes = {}
    for name, reason in LACKING.items():
        value = getattr(asked, name)
        if value == asked.off_value(name):
            continue
        if value != ModelSettings.model_fields[name].default:
            raise InvalidSetting(
                Message(
                    "{name}={value} cannot run on several machines: {reason}.",
                    name=name,
                    value=as_text(value),
                    reason=reason,
                ),
                name,
            )
        notes[name] = Message("Switched off on several machines: {reason}.", reason=reason)
    return notes


def check_shares(launch: Launch, own_limit: int) -> None:
    """Whether each machine's limit has room for its ranks, were nothing else loaded here.

    A launch that has its seats knows what else the other machines hold.
    """
    if launch.estimate() > own_limit:
        raise InvalidSetting(
            Message(
                "This machine's share of {model} needs about {needed}, and its memory limit is "
                "{limit}. Add machines, raise memory_limit_gb, or use a smaller quantization.",
                model=launch.model.id,
                needed=units.size(launch.estimate()),
                limit=units.size(own_limit),
            ),
            "machines",
        )
    for machine in launch.remote_machines:
        held = sum(seat.held_bytes for seat in launch.seats if seat.machine == machine)
        if launch.rank_estimate() + held > memory.limit_of(machine):
            raise InvalidSetting(no_room_on(machine, launch, held), "machines")


def no_room_on(machine: Machine, launch: Launch, held: int) -> Message:
    """`held` is what other models keep of the machine."""
    return Message(
        "The share of {model} for the machine {name} needs about {needed}, and its memory limit "
        "leaves {room}. Add machines, or use a smaller quantization.",
        model=launch.model.id,
        name=machine.name,
        needed=units.size(launch.rank_estimate()),
        room=units.size(max(0, memory.limit_of(machine) - held)),
    )
