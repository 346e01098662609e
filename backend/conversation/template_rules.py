"""Find out what a chat template demands and what it drops, by rendering small conversations.

The templates of one family differ in these from version to version, and people edit them.
"""

import functools
import json
import re
import time
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2.sandbox

from .turns import Json

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
THINKING_SWITCHES = ("enable_thinking", "thinking")
# Transformers' tag that marks the assistant's text for training. It changes no output.
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
TEXT = {"type": "string", "description": "P"}
NUMBER_CHOICE = {"type": "integer", "description": "P", "enum": [1, 2], "default": 1}
SHORT_ID = "abcdefgh"
LONG_ID = "call_00000000-0000-4000-8000-00000000000"


@dataclass(frozen=True)
class Rules:
    """What the template can do. The defaults are for one that could not be tried."""

    leading_system: bool = True
    system_alone: bool = True
    # The roles after which a system message is shown in its place.
    system_after: frozenset[str] = frozenset()
    lists_tools: bool = True
    tools_need_all_fields: bool = False
    # It can list a choice whose default is not a string.
    any_default: bool = True
    shows_calls: bool = True
    shows_results: bool = True
    arguments_as_text: bool = False
    long_ids: bool = True
    parallel_calls: bool = True
    text_beside_calls: bool = True
    text_beside_later_calls: bool = True
    text_and_reasoning_beside_calls: bool = True
    result_without_call: bool = True
    user_after_result: bool = True
    # Many templates show reasoning only since the user last spoke.
    user_turn_keeps_reasoning: bool = True
    user_twice: bool = True
    assistant_twice: bool = True
    calls_after_assistant: bool = True
    assistant_first: bool = True
    empty_assistant: bool = True
    efforts: tuple[str, ...] = EFFORTS
    # The variable that turns its thinking on and off, and whether that is on if it is not given.
    thinking_switch: str | None = None
    thinks_by_default: bool = False


@functools.lru_cache(maxsize=128)
def rules_of(template: str) -> Rules:
    probe = _Probe(template)
    if not probe.shows([_user("Q1"), _assistant("A1"), _user("Q2")], "Q1", "A1", "Q2"):
        return Rules()
    return probe.rules()


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _assistant(text: str) -> Json:
    return {"role": "assistant", "content": text}


def _tool(name: str, parameter: Json = TEXT) -> Json:
    parameters = {"type": "object", "properties": {"path": parameter}}
    function = {"name": name, "description": "D", "parameters": parameters}
    return {"type": "function", "function": function}


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Probe:
    def __init__(self, source: str) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": time.strftime}
        try:
            self._template = environment.from_string(GENERATION_TAG.sub(r"\1\2with\3", source))
        except jinja2.TemplateError:
            self._template = environment.from_string("")
        self._arguments: Json | str = {"path": "V"}

    def render(self, messages: list[Json], **variables: Any) -> str | None:
        """None if the template refuses."""
        defaults = {"bos_token": "", "eos_token": "", "tools": None}
        try:
            return self._template.render(
                defaults | variables, messages=messages, add_generation_prompt=True
            )
        except Exception:  # a template is the model's own code, and raises what it likes
            return None

    def shows(self, messages: list[Json], *marks: str, **variables: Any) -> bool:
        """Whether the template takes the messages, and shows the marks in this order."""
        text = self.render(messages, enable_thinking=True, **variables)
        return text is not None and re.search(".*".join(marks), text, re.DOTALL) is not None

    def _step(
        self, text: str = "", thought: str = "", count: int = 1, id_start: str = SHORT_ID
    ) -> list[Json]:
        """An assistant's turn with calls to CALLED1 and so on, then RESULT1 and so on."""
        turn: Json = _assistant(text) | {"tool_calls": []}
        results = []
        if thought:
            turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
        for number in range(1, count + 1):
            call_id, name = f"{id_start}{number}", f"CALLED{number}"
            function = {"name": name, "arguments": self._arguments}
            turn["tool_calls"].append({"id": call_id, "type": "function", "function": function})
            result = {"role": "tool", "tool_call_id": call_id, "name": name}
            results.append(result | {"content": f"RESULT{number}"})
        return [turn, *results]

    def rules(self) -> Rules:
        shows, asked = self.shows, _user("Q1")
        bare_tool = {"type": "function", "function": {"name": "TOOL1"}}
        lists_tools = shows([asked], "TOOL1", tools=[_tool("TOOL1")])
        call_rules = self._call_rules()
        return Rules(
            leading_system=shows([{"role": "system", "content": "S1"}, asked], "S1", "Q1"),
            system_alone=shows([{"role": "system", "content": "S1"}], "S1", tools=[_tool("T")]),
            any_default=not lists_tools or shows([asked], tools=[_tool("TOOL1", NUMBER_CHOICE)]),
            system_after=self._system_places(),
            lists_tools=lists_tools,
            tools_need_all_fields=lists_tools and not shows([asked], tools=[bare_tool]),
            user_twice=shows([asked, _user("Q2")], "Q1", "Q2"),
            assistant_twice=shows([asked, _assistant("A1"), _assistant("A2"), asked], "A1", "A2"),
            assistant_first=shows([_assistant("A1"), asked], "A1", "Q1"),
            empty_assistant=shows([asked, _assistant(""), asked]),
            efforts=self._efforts(),
            **self._thinking_rules(),
            **call_rules,
        )

    def _efforts(self) -> tuple[str, ...]:
        """A template refuses a level that it does not know, or else writes its default in its place."""

        def render(effort: str) -> str | None:
            return self.render([_user("Q1")], enable_thinking=True, reasoning_effort=effort)

        prompts = {effort: render(effort) for effort in EFFORTS}
        taken = [effort for effort in EFFORTS if prompts[effort] is not None]
        fallback = render("unheard-of")
        falling_back = [effort for effort in taken if prompts[effort] == fallback]
        words = re.findall(r"\w+", (fallback or "").lower())
        default = [effort for effort in falling_back if effort in words]
        if not default or falling_back == taken:
            return tuple(taken)
        return tuple(effort for effort in taken if effort in default or effort not in falling_back)

    def _thinking_rules(self) -> Json:
        asked = [_user("Q1")]
        for name in THINKING_SWITCHES:
            on, off = (self.render(asked, **{name: value}) for value in (True, False))
            if on != off:
                return {"thinking_switch": name, "thinks_by_default": self.render(asked) == on}
        return {}

    def _call_rules(self) -> Json:
        asked = _user("Q1")

        def shows(messages: list[Json], *marks: str) -> bool:
            return self.shows([asked, *messages], *marks)

        as_text = not shows(self._step())
        if as_text:
            self._arguments = json.dumps(self._arguments)
        if not shows(self._step(), "RESULT1"):
            return {"shows_calls": False, "shows_results": False}
        step, note = self._step(), _user("Q2")
        rules = {
            "long_ids": shows(self._step(id_start=LONG_ID), "RESULT1"),
            "result_without_call": shows(step[1:], "RESULT1"),
            "user_after_result": shows([*step, note], "RESULT1", "Q2"),
        }
        if not shows(step[:1], "CALLED1") and not shows(step, "CALLED1", "path", "RESULT1"):
            return rules | {"shows_calls": False}
        thinking = self._step(thought="THOUGHT")
        return rules | {
            "arguments_as_text": as_text,
            "parallel_calls": shows(self._step(count=2), "CALLED2", "RESULT1", "RESULT2"),
            "text_beside_calls": shows(self._step("A1"), "A1"),
            "text_beside_later_calls": shows([*step, *self._step("A1")], "A1"),
            "text_and_reasoning_beside_calls": shows(self._step("A1", "THOUGHT")),
            "calls_after_assistant": shows([_assistant("A1"), *step, _assistant("A2"), note], "A1"),
            "user_turn_keeps_reasoning": (
                shows([*thinking, note], "THOUGHT") or not shows(thinking, "THOUGHT")
            ),
        }

    def _system_places(self) -> frozenset[str]:
        opening = [{"role": "system", "content": "S1"}, _user("Q1")]
        late, answer, again = {"role": "system", "content": "S2"}, _assistant("A2"), _user("Q2")
        trials = {
            "user": ([late, answer, again], "Q1"),
            "assistant": ([_assistant("A1"), late, again], "A1"),
            "tool": ([*self._step(), late, answer, again], "RESULT1"),
        }
        return frozenset(
            role
            for role, (messages, before) in trials.items()
            if self.shows([*opening, *messages], "S1", before, "S2", "Q2")
        )
