"""A SPEC: `default`, `saved`, or changes such as `engine=0.7.0,kv_bits=4`."""

import re
from typing import Any

from ..errors import InvalidSetting
from ..messages import Message
from ..settings.options import as_text
from ..settings.saved import DEFAULTS
from ..settings.schema import ModelSettings

MARKS = re.compile(r'"(?:[^"\\]|\\.)*"|[{},]')


def parse(spec: str, saved: ModelSettings) -> ModelSettings:
    """Changes apply to the defaults, or to the saved settings after `saved,`."""
    parts = _parts(spec)
    base = saved if parts[0] == "saved" else DEFAULTS
    if parts[0] in ("default", "saved"):
        del parts[0]
    changes: dict[str, Any] = {}
    for part in parts:
        name, equals, text = part.partition("=")
        if not equals:
            raise InvalidSetting(
                Message(
                    "'{spec}' is no variant. Write default, saved, or changes such as "
                    "engine=0.7.0,kv_bits=4.",
                    spec=spec,
                ),
                "variant",
            )
        changes[name.strip()] = ModelSettings.parse(name.strip(), text)
    return base.changed(changes)


def _parts(spec: str) -> list[str]:
    """A comma inside a JSON object parts nothing."""
    parts, start, depth = [], 0, 0
    for mark in MARKS.finditer(spec):
        depth += {"{": 1, "}": -1}.get(mark.group(), 0)
        if mark.group() == "," and depth <= 0:
            parts.append(spec[start : mark.start()].strip())
            start = mark.end()
    return [*parts, spec[start:].strip()]


def spell(settings: ModelSettings) -> str:
    """The SPEC that gives these settings on any machine."""
    changes = settings.differences(DEFAULTS)
    changes.pop("aliases", None)
    return ",".join(f"{name}={as_text(value)}" for name, value in changes.items()) or "default"
