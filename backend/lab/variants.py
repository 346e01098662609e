"""A SPEC: `default`, `saved`, or changes such as `engine=0.7.0,kv_bits=4`."""

from typing import Any

from ..errors import InvalidSetting
from ..settings.options import as_text
from ..settings.saved import DEFAULTS
from ..settings.schema import ModelSettings


def parse(spec: str, saved: ModelSettings) -> ModelSettings:
    """Changes apply to the defaults, or to the saved settings after `saved,`."""
    parts = [part.strip() for part in spec.split(",")]
    base = saved if parts[0] == "saved" else DEFAULTS
    changes: dict[str, Any] = {}
    for part in parts[parts[0] in ("default", "saved") :]:
        name, equals, text = part.partition("=")
        if not equals:
            raise InvalidSetting(
                f"'{spec}' is no variant. Write default, saved, or changes such as "
                "engine=0.7.0,kv_bits=4.",
                "variant",
            )
        changes[name.strip()] = ModelSettings.parse(name.strip(), text)
    return base.changed(changes)


def spell(settings: ModelSettings) -> str:
    """The SPEC that gives these settings on any machine."""
    changes = settings.differences(DEFAULTS)
    changes.pop("aliases", None)
    return ",".join(f"{name}={as_text(value)}" for name, value in changes.items()) or "default"
