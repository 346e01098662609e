"""Settings and their values as a person reads them. `as_text` gives them as a person types them."""

import json
from typing import Any

from ..wire.messages import Message
from .options import as_text
from .schema import ConsoleSettings, ModelSettings

OPTIONS = ModelSettings.options | ConsoleSettings.options
ON, OFF = Message("on"), Message("off")


def label_of(name: str) -> str:
    """What is shown beside settings but is none, such as a package, keeps its name."""
    return Message.term(OPTIONS[name].label) if name in OPTIONS else Message.quote(name)


def value_in_words(name: str, value: Any) -> str:
    """An empty value is given by what it means."""
    if value in (None, [], {}):
        return Message.term(OPTIONS[name].unset) if name in OPTIONS else Message("unknown")
    if isinstance(value, bool):
        return ON if value else OFF
    if name in OPTIONS and OPTIONS[name].choices and value in (ON, OFF):
        return ON if value == ON else OFF
    if name == "profiles":
        return _joined([_profile(profile, values) for profile, values in value.items()])
    if isinstance(value, dict):
        pairs = (f"{key}={json.dumps(one, ensure_ascii=False)}" for key, one in value.items())
        return Message.quote(", ".join(pairs))
    return Message.quote(as_text(value))


def setting_in_words(name: str, value: Any) -> Message:
    return Message("{field}: {reason}", field=label_of(name), reason=value_in_words(name, value))


def _profile(name: str, values: dict[str, Any]) -> Message:
    if not values:
        return Message.quote(name)
    settings = [setting_in_words(setting, value) for setting, value in values.items()]
    return Message("{profile} ({settings})", profile=name, settings=settings)


def _joined(parts: list[Message]) -> Message:
    return Message("{text}", text=parts)
