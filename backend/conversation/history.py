"""Put a client's history into the shape that every template expects."""

import re
from dataclasses import replace

from ..wire.messages import Message
from .turns import INSTRUCTION_ROLES, Part, Turn

# Claude Code sends this as its first system block, with a value that differs by conversation.
BILLING_HEADER = "x-anthropic-billing-header:"
BILLING_LINE = re.compile(rf"^{BILLING_HEADER}(?:(?: *[\w-]+=[^;\n]*;?)+ *|.*)\n*", re.MULTILINE)

Notes = list[Message]


def tidy(turns: list[Turn], notes: Notes) -> list[Turn]:
    """The client's own turns are never changed: the log shows them."""
    turns = _without_billing_line(turns, notes)
    turns = _with_replies_joined(turns, notes)
    return _with_results_after_calls(turns, notes)


def joined(first: Turn, second: Turn) -> Turn:
    """One turn with the content of both, in the role of the first."""
    parts: list[Part] = [*first.parts, *second.parts]
    if not (first.has_attachments or second.has_attachments):
        parts = [paragraphs(first.text, second.text)]
    reasoning = paragraphs(first.reasoning, second.reasoning)
    return replace(first, parts=parts, reasoning=reasoning, calls=first.calls + second.calls)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _without_billing_line(turns: list[Turn], notes: Notes) -> list[Turn]:
    kept = []
    for turn in turns:
        if turn.role in INSTRUCTION_ROLES and BILLING_HEADER in turn.text:
            text, count = BILLING_LINE.subn("", turn.text)
            if count:
                notes.append(
                    Message(
                        "The client's billing line was left out of the prompt. It differs between "
                        "conversations, and would keep the cache from serving them."
                    )
                )
                if text:
                    kept.append(replace(turn, parts=[text]))
                continue
        kept.append(turn)
    return kept


def _with_replies_joined(turns: list[Turn], notes: Notes) -> list[Turn]:
    kept: list[Turn] = []
    for turn in turns:
        follows_assistant = kept and turn.role == kept[-1].role == "assistant"
        if follows_assistant and (turn.calls or kept[-1].calls or not kept[-1].text):
            kept[-1] = joined(kept[-1], turn)
            notes.append(Message("The parts of one reply were joined into one assistant turn."))
        else:
            kept.append(turn)
    return kept


def _with_results_after_calls(turns: list[Turn], notes: Notes) -> list[Turn]:
    kept: list[Turn] = []
    index = 0
    while index < len(turns):
        turn, end = turns[index], index + 1
        if turn.calls:
            while end < len(turns) and turns[end].role != "assistant":
                end += 1
            kept += _step(turn, turns[index + 1 : end], index, notes)
        else:
            kept.append(turn)
        index = end
    return kept


def _step(caller: Turn, following: list[Turn], number: int, notes: Notes) -> list[Turn]:
    """The calls, their results in the same order, then all else. Most templates show no ids."""
    calls = [
        call if call.id else replace(call, id=f"call_{number}_{place}")
        for place, call in enumerate(caller.calls)
    ]
    unanswered = list(range(len(calls)))
    results: list[tuple[int, Turn]] = []
    for turn in following:
        if turn.role != "tool":
            continue
        # A result with no known id answers the first call that still waits, of its tool if it names one.
        same_id = [place for place in unanswered if calls[place].id == turn.call_id]
        same_name = [place for place in unanswered if calls[place].name == turn.name]
        if unanswered:
            place = (same_id or same_name or unanswered)[0]
            unanswered.remove(place)
            results.append((place, replace(turn, call_id=calls[place].id, name=calls[place].name)))
        else:
            results.append((len(calls), replace(turn, name=turn.name or calls[-1].name)))
    ordered = sorted(results, key=lambda result: result[0])
    others = [turn for turn in following if turn.role != "tool"]
    results_lead = all(turn.role == "tool" for turn in following[: len(results)])
    if not results_lead or [place for place, _ in ordered] != [place for place, _ in results]:
        notes.append(Message("Tool results were put directly after their calls, in their order."))
    return [replace(caller, calls=calls), *(turn for _, turn in ordered), *others]
