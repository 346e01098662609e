"""How an option is declared, parsed from text, and validated."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    GetJsonSchemaHandler,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema

from ..common import allowed
from ..common.validation import must_be, not_unicode, schema_of
from ..errors import InvalidSetting
from ..wire.messages import Message

NULL_WORDS = ("", "null", "none", "off")
# A whole number as our own messages write it.
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
# The kinds of model that write replies.
GENERATING = ("text", "vision")


@dataclass(frozen=True)
class Option:
    """Annotates a field. The form, the API, the docs and the engine's flags all read it."""

    group: str
    # It makes sense without its group, and ends with its unit in brackets.
    label: str
    help: str
    choices: tuple[Any, ...] = ()
    # A live option applies when saved; any other needs a reload.
    live: bool = False
    # The environment variable by which mlx-vlm's own server takes it.
    variable: str | None = None
    # The feature that an engine must have for any value but `off`, where that is not `variable`.
    needs: str | None = None
    # The value with this feature out of the way, where that is not the default.
    off: Any = ...
    # The option that must be on for this one to matter.
    under: str | None = None
    # What an empty field means.
    unset: str = "off"
    # A value to show in an error, where the type alone says too little.
    example: str | None = None
    # People change it often, so the form has it first, followed by the options under it.
    common: bool = False
    # The kinds of model on which it has an effect.
    kinds: tuple[str, ...] = GENERATING
    # The engines on which it has one, where `feature` does not tell.
    engines: Literal["any", "mlx-vlm", "step loop", "builtin"] = "any"
    # The only `sys.platform` on which it has one.
    platform: str | None = None
    # Another option, and a value of that under which this one has none.
    idle_when: tuple[str, Any] | None = None

    @property
    def unit(self) -> str | None:
        bracketed = self.label.rpartition("(")[2].removesuffix(")")
        return bracketed if bracketed in allowed.UNITS else None

    @property
    def feature(self) -> str | None:
        """What an engine must have to run this: see `Engine.features`."""
        return self.needs or self.variable

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, describe: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return describe(schema) | {"title": self.label, "description": self.explanation}

    @property
    def explanation(self) -> str:
        if self.choices:
            return f"{self.help} One of {', '.join(map(as_text, self.choices))}."
        return self.help


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, strict=True)

    options: ClassVar[dict[str, Option]]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls.options = {
            name: next(item for item in field.metadata if isinstance(item, Option))
            for name, field in cls.model_fields.items()
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, option in self.options.items():
            value = getattr(self, name)
            if option.choices and value is not None and value not in option.choices:
                raise self._refusal(name, value)
        self.check_together()
        return self

    def check_together(self) -> None:
        """Rules that span options."""

    def changed(self, changes: Mapping[str, Any]) -> Self:
        try:
            return self.model_validate(self.model_dump() | dict(changes))
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            if first["type"] == "extra_forbidden":
                raise InvalidSetting(
                    Message("There is no setting '{name}'.", name=name), name
                ) from error
            if first["type"] == "string_unicode":
                raise InvalidSetting(not_unicode(name), name) from error
            raise self._refusal(name, changes.get(name)) from error

    @classmethod
    def allowed_values(cls, name: str) -> Message:
        option = cls.options[name]
        if option.choices:
            return allowed.in_words([{"enum": option.choices}])
        schema = schema_of(cls)
        members = allowed.alternatives(schema["properties"][name], schema)
        words = allowed.in_words(members, option.unit)
        if option.example:
            return Message("{allowed}, such as {example}", allowed=words, example=option.example)
        return words

    @classmethod
    def _refusal(cls, name: str, given: Any) -> InvalidSetting:
        problem = must_be(name, cls.allowed_values(name), given)
        if type(None) in cls.types(name):
            problem = Message(
                "{problem} It can also be left empty ({meaning}).",
                problem=problem,
                meaning=Message.term(cls.options[name].unset),
            )
        return InvalidSetting(problem, name)

    def differences(self, other: "Settings") -> dict[str, Any]:
        """The values of this one that the other does not share."""
        theirs = other.model_dump()
        return {name: value for name, value in self.model_dump().items() if value != theirs[name]}

    @classmethod
    def types(cls, name: str) -> tuple[Any, ...]:
        annotation = cls.model_fields[name].annotation
        if get_origin(annotation) in (list, dict):
            return (get_origin(annotation),)
        return tuple(map(_plain_type, get_args(annotation) or (annotation,)))

    @classmethod
    def parse(cls, name: str, text: str) -> Any:
        """A value as typed in a form or on the command line."""
        if name not in cls.options:
            raise InvalidSetting(Message("There is no setting '{name}'.", name=name), name)
        types, text = cls.types(name), text.strip()
        if list in types:
            return [item.strip() for item in text.split(",") if item.strip()]
        if type(None) in types and text.lower() in NULL_WORDS:
            return None
        if int in types and GROUPED_DIGITS.fullmatch(text):
            text = text.replace(",", "")
        try:
            if dict in types:
                value = TypeAdapter(dict).validate_json(text or "{}")
            else:
                value = TypeAdapter(types[0]).validate_strings(text)
            json.dumps(value, allow_nan=False)  # JSON has no NaN or infinity, so no setting has
        except ValueError as error:
            raise cls._refusal(name, text) from error
        return value


def _plain_type(member: Any) -> Any:
    if get_origin(member) is Literal:
        return str
    return get_args(member)[0] if get_origin(member) is Annotated else member


def as_text(value: Any) -> str:
    """The inverse of `Settings.parse`."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return ", ".join(value)
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False) if value else ""
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value)


def spell_value(value: Any) -> str:
    """As `as_text`, for people, who type and read `off` for no value."""
    return "off" if value is None else as_text(value)
