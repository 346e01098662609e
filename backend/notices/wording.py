"""The sentence of each notice."""

from typing import Any

from ..common import units
from ..settings.wording import label_of, value_in_words
from ..wire.messages import Message
from .contrast import MoreFaults, MoreMemory, MoreMisses, Slower, Worse
from .periods import SERVER, Changes
from .readings import Cause
from .slow_machine import SlowMachine


def of_regression(worse: Worse, changes: Changes) -> Message:
    change = _all_of([_change(name, before, after) for name, (before, after) in changes.items()])
    match worse:
        case MoreMemory():
            size = units.size(worse.bytes)
            return Message("Takes {size} more since {change}.", size=size, change=change)
        case Slower():
            return _slower(worse, change)
        case MoreFaults():
            return Message(
                "Loops or has other faults in {now} of its replies, up from {then}, since {change}.",
                now=units.percent(worse.share),
                then=units.percent(worse.earlier_share),
                change=change,
            )
        case MoreMisses():
            return Message(
                "Misses the cache on {now} of the prompts that repeat an earlier one, up from "
                "{then}, since {change}.",
                now=units.percent(worse.share),
                then=units.percent(worse.earlier_share),
                change=change,
            )


def of_slow_machine(found: SlowMachine) -> Message:
    share = units.percent(found.slower.share)
    seen = _all_of([_seen(cause, found) for cause in found.causes])
    if found.slower.stage == "decode":
        return Message(
            "Recent requests decoded {share} slower while {seen}.", share=share, seen=seen
        )
    return Message("Recent requests prefilled {share} slower while {seen}.", share=share, seen=seen)


def of_lookup_advice(share: float) -> Message:
    return Message(
        "Lookup speculation would have saved an estimated {share} of the time spent decoding "
        "this model's recent replies.",
        share=units.percent(share),
    )


def _slower(slower: Slower, change: Message) -> Message:
    share = units.percent(slower.share)
    if slower.is_beyond_machine and slower.stage == "decode":
        return Message(
            "Decodes at least {share} slower since {change}, after allowing for a slower machine.",
            share=share,
            change=change,
        )
    if slower.is_beyond_machine:
        return Message(
            "Prefills at least {share} slower since {change}, after allowing for a slower machine.",
            share=share,
            change=change,
        )
    if slower.stage == "decode":
        return Message("Decodes {share} slower since {change}.", share=share, change=change)
    return Message("Prefills {share} slower since {change}.", share=share, change=change)


def _seen(cause: Cause, found: SlowMachine) -> Message:
    reading = found.reading
    match cause:
        case "load":
            share = units.percent(reading.others_share)
            return Message("other processes used {share} of the processor", share=share)
        case "clock":
            assert reading.probe_seconds and found.usual.probe_seconds
            share = units.percent(found.usual.probe_seconds / reading.probe_seconds)
            return Message("the processor ran at {share} of its usual speed", share=share)
        case "gpu":
            share = units.percent(reading.others_gpu)
            return Message("other processes used {share} of the GPU", share=share)
        case "heat":
            return Message("the machine was hot")
        case "low_power":
            return Message("Low Power Mode was on")


def _all_of(clauses: list[Message]) -> Message:
    if len(clauses) == 1:
        return clauses[0]
    return Message("{changes} and {last}", changes=clauses[:-1], last=clauses[-1])


def _change(name: str, before: Any, after: Any) -> Message:
    if name == "weights":
        return Message("the weights changed")
    if name == "engine_code":
        return Message("the engine's code changed")
    if name == "console":
        return Message("the console changed to {version}", version=after)
    if name == "engine":
        return Message("the engine changed from {before} to {after}", before=before, after=after)
    if name == SERVER:
        return Message(
            "the server's version changed from {before} to {after}", before=before, after=after
        )
    return Message(
        "{name} changed from {before} to {after}",
        name=label_of(name),
        before=value_in_words(name, before),
        after=value_in_words(name, after),
    )
