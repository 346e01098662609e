"""Recognise an audio file by its first bytes, since clients give wrong names and types."""

import re
from dataclasses import dataclass

from ..errors import BadRequest, about_field
from ..wire.messages import Message

MAX_HOURS = 4
MAX_SECONDS = MAX_HOURS * 3600
ID3_HEADER_BYTES = 10


@dataclass(frozen=True)
class Format:
    name: str
    opening: bytes
    # ffmpeg is told which to use. Left to guess, it would follow a playlist to other files.
    demuxer: str
    needs_ffmpeg: bool = True


FORMATS = (
    Format("WAV", rb"(RIFF|RF64)....WAVE", "wav", needs_ffmpeg=False),
    Format("FLAC", rb"fLaC", "flac", needs_ffmpeg=False),
    Format("AAC", rb"\xff[\xf0\xf1\xf8\xf9]", "aac"),
    Format("MP3", rb"\xff[\xe2-\xff]", "mp3", needs_ffmpeg=False),
    Format("Ogg", rb"OggS", "ogg"),
    Format("WebM", rb"\x1a\x45\xdf\xa3", "matroska"),
    Format("MP4", rb"....(ftyp|moov|mdat|wide|free)", "mov"),
    Format("MPEG", rb"\x00\x00\x01\xba", "mpeg"),
    Format("AIFF", rb"FORM....AIF[FC]", "aiff"),
    Format("CAF", rb"caff", "caf"),
    Format("AMR", rb"#!AMR", "amr"),
)


def refusal(reason: Message, code: str = "invalid_audio") -> BadRequest:
    return BadRequest(about_field("file", reason), "file", code)


def too_long() -> BadRequest:
    reason = Message("The audio is longer than {hours} hours. Split it.", hours=MAX_HOURS)
    return refusal(reason, "audio_too_long")


def recognise(data: bytes) -> Format:
    if not data:
        raise refusal(Message("It is empty."))
    start = _past_tag(data)
    # Encoders pad the space before an MP3's first frame.
    openings = (data[start : start + 16], data[start : start + 65_536].lstrip(b"\0"))
    for opening in openings:
        for one in FORMATS:
            if re.match(one.opening, opening, re.DOTALL):
                return one
    names = [one.name for one in FORMATS]
    raise refusal(Message("It is not audio in any of these formats: {names}.", names=names))


def _past_tag(data: bytes) -> int:
    """An ID3 tag gives its length in four bytes of seven bits."""
    start = 0
    for _ in range(4):  # some editors add a tag of their own
        if not data.startswith(b"ID3", start):
            break
        length = 0
        for byte in data[start + 6 : start + ID3_HEADER_BYTES]:
            length = length << 7 | byte & 0x7F
        start += ID3_HEADER_BYTES + length
    return start
