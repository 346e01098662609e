"""A trial's report for others to read.

Each text is treated by the kind that its field declares. One with no kind is left out, as is a
setting or a sentence's value that is not listed here. So a new one is private until someone has
thought about it.
"""

import dataclasses
import difflib
import functools
import shlex
from collections.abc import Callable, Iterator
from typing import Any, get_args, get_type_hints

from ...store.redaction import FIGURE, LEFT_OUT, OWN_NAMES
from ...wire.messages import QUOTE, Message
from ..variants import WithModel, parts_of
from ..workloads.workload import DATA_SET_KEYS, EXPECTATIONS
from .fields import Holds
from .report import Report

NAMING_SETTINGS = ("model", "engine", "draft_model", "adapter", "machines")
# The slots of the lab's sentences that take a name, and those that take settings as they are spelled.
NAME_SLOTS = (
    "model", "engine", "engines", "name", "first_bad", "last_good", "version", "day", "machine",
)  # fmt: skip
SETTINGS_SLOTS = ("variant", "candidate", "changes")
# A workload's ignored keys are named if they are these, or nearly, as a misspelling is.
WORKLOAD_KEYS = ("expect", "vars", "max_tokens", "messages", *EXPECTATIONS, *DATA_SET_KEYS)
MISSPELT_LIKENESS = 0.85
NAMING_FLAGS = (
    "--model", "--model-dir", "--workload", "--request", "--conversation", "--engines",
    "--symptom", "--goal", "--minutes", "--repeats",
)  # fmt: skip
SETTINGS_FLAGS = ("--variant", "--bad", "--good")


def without_prompts(report: Report) -> Report:
    redacted: Report = _Redactor(report).redact(report, [])
    return redacted


class _Redactor:
    def __init__(self, report: Report) -> None:
        self._load_failures = report.load_failures
        # The built-in workload's prompts are ours, so the replies and errors quote nobody.
        self._is_built_in = not report.workload.private

    def redact(self, value: Any, declared: list[object]) -> Any:
        """`declared` has the kinds and the literal values in the type of the value's field."""
        if value is None or isinstance(value, int | float):
            return value
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = _declarations(type(value)).items()
            redacted = {name: self.redact(getattr(value, name), kinds) for name, kinds in fields}
            return dataclasses.replace(value, **redacted)
        if isinstance(value, list | tuple):
            return type(value)(self.redact(item, declared) for item in value)
        if not isinstance(value, dict):
            return self._text(value, declared)
        if Holds.SETTINGS in declared:
            return _settings(value)
        if Holds.DIFFERENCES in declared:
            return _differences(value)
        return {key: self.redact(item, declared) for key, item in value.items()}

    def _text(self, text: str, declared: list[object]) -> str | None:
        if Holds.NAME in declared or text in declared:
            return text
        if Holds.SPEC in declared:
            return _spelled(text)
        if Holds.COMMAND in declared:
            return _command(text)
        if Holds.ENGINE_TEXT in declared:
            return self._engine_text(text)
        if Holds.EXCERPT in declared:
            return text if self._is_built_in else None
        if Holds.SENTENCE in declared and isinstance(text, Message):
            return _refilled(text, self._in_slot) if text.id != QUOTE else LEFT_OUT
        return LEFT_OUT

    def _in_slot(self, slot: str, value: Any) -> Any:
        if slot == "cause":
            return self._engine_text(value)
        if isinstance(value, list):
            return [self._in_slot(slot, item) for item in value]
        if isinstance(value, Message) and value.id == QUOTE:
            return self._in_slot(slot, value.values["text"])
        if isinstance(value, Message) and slot == "names":  # a column's name is a key too
            return _refilled(value, lambda _, name: self._in_slot(slot, name))
        if isinstance(value, Message):
            return _refilled(value, self._in_slot)
        if slot in NAME_SLOTS:
            return value
        if slot == "names" and difflib.get_close_matches(
            value, WORKLOAD_KEYS, 1, MISSPELT_LIKENESS
        ):
            return value
        if slot in SETTINGS_SLOTS:
            return _spelled(value)
        return _if_figure(value)

    def _engine_text(self, text: str) -> str:
        """An error or a log. Once a worker has had a prompt, any of its words may be a quotation."""
        if self._is_built_in or text in self._load_failures:
            return text
        return str(_wording_and_figures("", text))


@functools.cache
def _declarations(owner: type) -> dict[str, list[object]]:
    hints = get_type_hints(owner, include_extras=True)
    return {name: list(_parts_of_type(hint)) for name, hint in hints.items()}


def _parts_of_type(hint: object) -> Iterator[object]:
    for part in get_args(hint):
        yield part
        yield from _parts_of_type(part)


def _refilled(message: Message, judge: Callable[[str, Any], Any]) -> Message:
    values = {slot: judge(slot, value) for slot, value in message.values.items()}
    return message.with_values(values)


def _if_figure(value: Any) -> Any:
    if isinstance(value, int | float) or value == "" or FIGURE.fullmatch(value):
        return value
    return LEFT_OUT


def _wording_and_figures(slot: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_wording_and_figures(slot, item) for item in value]
    if isinstance(value, Message):
        return _refilled(value, _wording_and_figures)
    return value if slot in OWN_NAMES else _if_figure(value)


def _takes_no_text(setting: str) -> bool:
    if setting not in WithModel.options:
        return False
    if setting in NAMING_SETTINGS or WithModel.options[setting].choices:
        return True
    return set(WithModel.types(setting)) <= {bool, int, float, type(None)}


def _setting(name: str, value: Any) -> Any:
    if _takes_no_text(name) or isinstance(value, int | float) or not value:
        return value
    return LEFT_OUT


def _settings(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _setting(name, value) for name, value in values.items()}


def _differences(values: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {name: [_setting(name, value) for value in sides] for name, sides in values.items()}


def _spelled(text: str) -> str:
    """A variant, a label or a list of changes. A part with no `=` goes with the one before it."""
    parts = parts_of(text)
    kept, is_kept = [], True
    for part in parts:
        name, equals, value = (piece.strip() for piece in part.partition("="))
        if equals:
            is_kept = _takes_no_text(name) or (name in WithModel.options and not value)
        if is_kept:
            kept.append(part)
        elif equals and name in WithModel.options:
            kept.append(f"{name}={LEFT_OUT}")
    if kept == parts:
        return text
    return ",".join(kept) or LEFT_OUT


def _command(line: str) -> str:
    program, verb, *options = shlex.split(line)
    words = [program, verb]
    for flag, value in zip(options[::2], options[1::2], strict=True):
        if flag in NAMING_FLAGS:
            words += [flag, value]
        elif flag in SETTINGS_FLAGS:
            words += [flag, _spelled(value)]
    return shlex.join(words)
