"""What a tuning says about each change, and in the end."""

import math
from typing import Any

from ... import units
from ...messages import Message
from ..summaries import in_a_row, memory_claim, sentences, speed_words
from ..variants import spell_changes
from .candidates import Changes

NO_TIME = Message("Not tried: the time was needed for others.")
# A smaller difference than this share would be printed as 0% or so.
NOTHING = 0.01


def trying(changes: Changes) -> Message:
    return Message("Trying {candidate}", candidate=spell_changes(changes))


def confirming(changes: Changes, number: int) -> Message:
    return Message(
        "Confirming {changes} on fresh runs ({number})",
        changes=spell_changes(changes),
        number=number,
    )


def step(changes: Changes, verdict: Message) -> Message:
    return Message("{changes}. {verdict}", changes=spell_changes(changes), verdict=verdict)


def too_slow(patience: float, usual: float) -> Message:
    return Message(
        "Dropped: it had not finished after {time}, where the saved settings take {usual}.",
        time=units.duration(patience),
        usual=units.duration(usual),
    )


def beaten(verdict: Message) -> Message:
    return Message("Another choice did better. {verdict}", verdict=verdict)


def unconfirmed(verdict: Message) -> Message:
    return Message("No time was left to confirm it. {verdict}", verdict=verdict)


def confirmed(outcome: str, runs: int, effects: Message) -> Message:
    if outcome == "kept":
        return Message("Kept: over {runs} fresh runs it {effects}.", runs=runs, effects=effects)
    if outcome == "no_gain":
        return Message("No gain: over {runs} fresh runs it {effects}.", runs=runs, effects=effects)
    return Message(
        "Not told from noise: over {runs} fresh runs it {effects}.", runs=runs, effects=effects
    )


def _figures(speed_ratio: float, memory_ratio: float) -> list[Message]:
    speed, memory = Message("runs at the same speed"), Message("takes the same memory")
    if abs(speed_ratio - 1) >= NOTHING:
        speed = Message("runs {speed}", speed=speed_words(speed_ratio))
    if abs(memory_ratio - 1) >= NOTHING:
        memory = memory_claim(memory_ratio)
    return [speed, memory]


def effects(speed_ratio: float, memory_ratio: float, changed: int, items: int) -> Message:
    output = Message("says the same")
    if changed:
        output = Message(
            "changes {count} of {items} replies within the bound", count=changed, items=items
        )
    return in_a_row([*_figures(speed_ratio, memory_ratio), output])


def summary(tried: list[dict[str, Any]]) -> Message:
    kept = [one for one in tried if one["outcome"] == "kept"]
    if kept:
        changes = {name: value for one in kept for name, value in one["changes"].items()}
        speed, memory = _figures(
            math.prod(one["speed_ratio"] for one in kept),
            math.prod(one["memory_ratio"] for one in kept),
        )
        parts = [
            Message(
                "With {changes}, the workload {speed} and {memory}.",
                changes=spell_changes(changes),
                speed=speed,
                memory=memory,
            )
        ]
    else:
        parts = [Message("Nothing better was found.")]
        parts += [
            Message(
                "{changes} was rejected: {harm}.",
                changes=spell_changes(one["changes"]),
                harm=one["harm"],
            )
            for one in tried
            if one["harm"]
        ][:1]
    if any(one["outcome"] == "unconfirmed" or one["verdict"] == NO_TIME for one in tried):
        parts.append(Message("More minutes might find more."))
    return sentences(parts)
