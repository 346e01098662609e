"""/v1/audio/transcriptions and /v1/audio/translations, in OpenAI's form."""

import contextlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import xxhash
from pydantic import Field

from ..common import units
from ..conversation.turns import Conversation, Json, Turn
from ..errors import BadRequest
from ..wire.messages import Message
from . import limits, multipart, unread
from .base import Call, Protocol
from .fields import Items, Name, Schema
from .transcript_writer import TranscriptWriter

MAX_FIELD_BYTES = 100_000
MAX_FILENAME_CHARACTERS = 200
TRUTH = {"true": True, "1": True, "false": False, "0": False}
# OpenAI's fields for its other models, each with the values of it that ask for nothing.
NOT_FOR_WHISPER = {
    "include": (),
    "keywords": (),
    "languages": (),
    "known_speaker_names": (),
    "known_speaker_references": (),
    "chunking_strategy": ("auto",),
}


class AudioFile(Schema):
    """What the log keeps in place of the audio."""

    name: str
    bytes: int
    digest: str


class AudioRequest(Schema):
    model: Name
    file: AudioFile
    language: Annotated[str, Field(max_length=40)] | None = None
    prompt: str | None = None
    temperature: Annotated[float, Field(ge=0, le=1)] | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] | None = None
    timestamp_granularities: Items[Literal["word", "segment"]] | None = None
    stream: bool | None = None


@dataclass
class AudioCall(Call):
    # The file, until it has been decoded.
    audio: bytes = b""


class Transcriptions(Protocol):
    route = "audio/transcriptions"
    schema = AudioRequest
    writer = TranscriptWriter
    task = "transcribe"
    prompt_field = "prompt"

    def parse(self, data: bytes, notes: list[Message]) -> tuple[Json, int]:
        body: Json = {}
        files = []
        for part in multipart.parts_of(data):
            name = part.name.partition("[")[0]
            if name == "file":
                files.append(part)
            elif name == "timestamp_granularities":
                body.setdefault(name, []).append(_value_of(name, part.data))
            elif part.data:  # a form sends its empty fields too
                body[name] = _value_of(name, part.data)
        if len(files) > 1:
            raise BadRequest(Message("file is given twice. Send one in each request."), "file")
        characters = limits.check(body, notes)
        return body | {"file": files[0]} if files else body, characters

    def validate(self, body: Json, characters: int = 0) -> Call:
        for name, idle in NOT_FOR_WHISPER.items():
            if name in body and body[name] not in idle:
                raise unread.not_supported(name, str(body[name])[:60], self.path)
        upload = body.get("file")
        if not isinstance(upload, multipart.Part):
            return super().validate(body, characters)
        described = {
            "name": (upload.filename or "")[-MAX_FILENAME_CHARACTERS:],
            "bytes": len(upload.data),
            "digest": xxhash.xxh3_64_hexdigest(upload.data),
        }
        call = super().validate(body | {"file": described}, characters)
        return AudioCall(**vars(call), audio=upload.data)

    def check(self, body: Json) -> None:
        form = body.get("response_format", "json")
        if "word" in body.get("timestamp_granularities", []) and form != "verbose_json":
            raise BadRequest(
                Message("timestamp_granularities needs response_format=verbose_json."),
                "timestamp_granularities",
            )
        if body.get("stream") and form not in ("json", "text"):
            raise BadRequest(Message("stream needs response_format=json or text."), "stream")

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        """The digest tells a retry from another file of the same name and size."""
        file = body["file"]
        facts = (file["name"], units.size(file["bytes"]), file["digest"])
        turns = [Turn("user", [body["prompt"]])] if body.get("prompt") else []
        return Conversation([*turns, Turn("user", [" · ".join(filter(None, facts))])])


class Translations(Transcriptions):
    route = "audio/translations"


def _value_of(name: str, data: bytes) -> Any:
    """A form has only texts. One that is not of its field's type is left for the schema to refuse."""
    field = name[:60]
    if len(data) > MAX_FIELD_BYTES:
        message = Message(
            "{name} is larger than {size}.", name=field, size=units.size(MAX_FIELD_BYTES)
        )
        raise BadRequest(message, field)
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise BadRequest(Message("{name} is not UTF-8 text.", name=field), field) from None
    if name == "stream":
        return TRUTH.get(text.lower(), text)
    if name == "temperature":
        with contextlib.suppress(ValueError):
            return float(text)
    return text
