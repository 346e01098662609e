"""The settings that mean something for a transcription model."""

from ..catalog.checkpoint import Model
from ..errors import InvalidSetting
from ..settings.saved import DEFAULTS
from ..settings.schema import ModelSettings
from ..wire.messages import Message

SETTINGS = [name for name, one in ModelSettings.options.items() if "transcription" in one.kinds]


def check(settings: ModelSettings, model: Model) -> None:
    if model.kind != "transcription":
        return
    for name, value in settings.differences(DEFAULTS).items():
        if name not in SETTINGS and value != settings.off_value(name):
            raise InvalidSetting(
                Message("{name} does not apply to a transcription model.", name=name), name
            )
