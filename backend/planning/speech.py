"""The settings that mean something for a transcription model."""

from ..catalog.checkpoint import Model
from ..errors import InvalidSetting
from ..settings.saved import DEFAULTS
from ..settings.schema import ModelSettings
from ..wire.messages import Message

SETTINGS = ("kind", "max_concurrent", "cpu_float32", "aliases", "pinned", "idle_unload_minutes")


def idle_settings(settings: ModelSettings, model: Model) -> list[str]:
    """Those that do not apply to it, and are not in its way."""
    if model.kind != "transcription":
        return []
    changed = settings.differences(DEFAULTS)
    return [name for name in settings.options if name not in SETTINGS and name not in changed]


def check(settings: ModelSettings, model: Model) -> None:
    if model.kind != "transcription":
        return
    for name, value in settings.differences(DEFAULTS).items():
        if name not in SETTINGS and value != settings.off_value(name):
            raise InvalidSetting(
                Message("{name} does not apply to a transcription model.", name=name), name
            )
