"""An agent that repeats a tool call with the same result, or alternates between two.

An agent resends its history, so one request holds all the calls that came before it.
"""

import json
from itertools import takewhile
from typing import Any

from ..conversation import ChatMessage, images_of, text_of
from ..messages import Message

CYCLES = 3
LONGEST_CYCLE = 2
# Enough messages for those cycles, with several parallel calls in each step.
RECENT_MESSAGES = 80

Step = tuple[tuple[str, str, object], ...]


def find(messages: list[ChatMessage]) -> dict[str, Any] | None:
    steps = _steps(messages[-RECENT_MESSAGES:])
    for period in range(1, LONGEST_CYCLE + 1):
        length = period
        while length < len(steps) and steps[-length - 1] == steps[period - length - 1]:
            length += 1
        if len(steps) >= length >= CYCLES * period:
            calls = [call for step in steps[-period:] for call in step]
            names = list(dict.fromkeys(name for name, _, _ in calls))
            return {
                "kind": "tool_loop",
                "detail": _describe(names, period, times=length // period),
                "sample": "; ".join(f"{name}({arguments[:120]})" for name, arguments, _ in calls),
            }
    return None


def _describe(names: list[str], period: int, times: int) -> Message:
    tools = names[-1]
    if len(names) > 1:
        tools = Message("{first} and {last}", first=names[:-1], last=names[-1])
    if period == 1:
        return Message(
            "The agent repeated a call to {tools} {times} times, with the same arguments and results.",
            tools=tools,
            times=times,
        )
    return Message(
        "The agent alternated between calls to {tools} {times} times, with the same arguments and results.",
        tools=tools,
        times=times,
    )


def _steps(messages: list[ChatMessage]) -> list[Step]:
    """Each assistant turn's calls with their results, since the user last spoke."""
    steps: list[Step] = []
    for index, message in enumerate(messages):
        if message.get("tool_calls"):
            calls = message["tool_calls"]
            after = list(takewhile(lambda m: m["role"] != "assistant", messages[index + 1 :]))
            results = {m.get("tool_call_id"): m for m in reversed(after) if m["role"] == "tool"}
            shown = tuple(url for m in after for url in images_of(m))
            steps.append(tuple(sorted(_call(c, results.get(c.get("id")), shown) for c in calls)))
        elif message["role"] == "user" and index and messages[index - 1]["role"] == "assistant":
            steps = []  # a note that comes along with a tool's result is not the user speaking
    return steps


def _call(
    call: ChatMessage, result: ChatMessage | None, images: tuple[str, ...]
) -> tuple[str, str, Any]:
    function = call["function"]
    arguments = json.dumps(json.loads(function["arguments"]), sort_keys=True, ensure_ascii=False)
    # A call with no result yet is like no other.
    return function["name"], arguments, (text_of(result) if result else f"\0{id(call)}", images)
