"""Commands and events as lines of JSON."""

import json
from dataclasses import is_dataclass
from typing import Any

from . import adapters, costs, embedding, group, hub, memory, plans, requests, speech, workers
from .messages import Message

Command = (
    workers.Command
    | requests.Request
    | requests.Cancel
    | memory.Allowance
    | memory.ShedCache
    | memory.Pause
    | group.Command
)
Event = (
    workers.Event
    | requests.RequestEvent
    | memory.Needs
    | memory.Measured
    | memory.CacheShed
    | group.Event
    | hub.HubAnswer
)

_TYPE_KEY = "$type"
# How each encoded line begins.
OPENING = f'{{"{_TYPE_KEY}"'.encode()
_MODULES = (adapters, costs, embedding, group, hub, memory, plans, requests, speech, workers)
_TYPES = {
    name: kind for module in _MODULES for name, kind in vars(module).items() if is_dataclass(kind)
}


def encode(value: object) -> str:
    """One line of ASCII. A client's own JSON must be a string in it, since it could name a type."""
    return json.dumps(_as_json(value))


def decode(data: str | bytes) -> Any:
    return json.loads(data, object_hook=_build)


def _as_json(value: object) -> Any:
    if isinstance(value, Message):
        return {_TYPE_KEY: Message.__name__, **value.as_json()}
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if is_dataclass(value):
        return {_TYPE_KEY: type(value).__name__, **_as_json(vars(value))}
    return value


def _build(fields: dict[str, Any]) -> object:
    name = fields.pop(_TYPE_KEY, None)
    if name is None:
        return fields
    if name == Message.__name__:
        return Message.from_json(fields)
    kind: Any = _TYPES[name]
    return kind(**fields)
