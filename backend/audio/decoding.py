"""In a bounded child process: write a file's audio as the samples that Whisper takes."""

import contextlib
import tempfile
from collections.abc import Iterator

from ..errors import StoreUnavailable
from ..wire.messages import Message
from ..wire.speech import SAMPLE_BYTES, SAMPLE_RATE
from . import ffmpeg
from .formats import MAX_SECONDS, Format, refusal, too_long

MAX_BYTES = MAX_SECONDS * SAMPLE_RATE * SAMPLE_BYTES
# A smaller file is seldom hours long, and is spared a second run of ffmpeg.
LEAST_BYTES_TO_SEEK = 100_000
# A program that writes a WAV to a pipe gives its length as about this, or more.
UNKNOWN_WAV_BYTES = 0x7F00_0000


class Undecodable(Exception):
    pass


def decode(data: bytes, found: Format, ffmpeg_program: str | None, target: str) -> bool:
    """True if the file is damaged, and only a part of it could be read."""
    try:
        return _decode(data, found, ffmpeg_program, target)
    except OSError as error:  # the disk is full, or ffmpeg cannot be started
        message = Message("The audio could not be decoded: {cause}.", cause=error.strerror)
        raise StoreUnavailable(message) from None


def _decode(data: bytes, found: Format, ffmpeg_program: str | None, target: str) -> bool:
    if not found.needs_ffmpeg:
        with contextlib.suppress(Undecodable):  # a WAV can hold any codec, and ffmpeg knows more
            return _with_miniaudio(data, found, target)
    if ffmpeg_program is None:
        raise refusal(
            Message(
                "This {format} file has no audio, is damaged, or has a codec that needs ffmpeg, "
                "which the console's machine does not have.",
                format=found.name,
            )
        )
    try:
        return _with_ffmpeg(data, found, ffmpeg_program, target)
    except ffmpeg.Failed as error:
        reason = Message(
            "This {format} file is damaged, or has no audio: {cause}.",
            format=found.name,
            cause=error,
        )
        raise refusal(reason) from None


def _with_miniaudio(data: bytes, found: Format, target: str) -> bool:
    import miniaudio  # only the child needs it

    describe = {"FLAC": miniaudio.flac_get_info, "MP3": miniaudio.mp3_get_info}
    try:
        stated = describe.get(found.name, miniaudio.wav_get_info)(data).duration
        # A WAV's stated length may be a placeholder, and its samples are quick to count.
        if stated > MAX_SECONDS and found.name != "WAV":
            raise too_long()
        # As floats, since its mix of three or six channels overflows in 16 bits.
        floats, whole = miniaudio.SampleFormat.FLOAT32, miniaudio.SampleFormat.SIGNED16
        mixed = miniaudio.stream_memory(
            data, floats, nchannels=1, sample_rate=SAMPLE_RATE, frames_to_read=SAMPLE_RATE
        )
        pieces = (miniaudio.convert_sample_format(floats, one.tobytes(), whole) for one in mixed)
        seconds = _write(pieces, target)
    except (miniaudio.MiniaudioError, ZeroDivisionError) as error:
        raise Undecodable from error
    if not seconds:
        raise Undecodable
    if found.name == "WAV":
        return len(data) < int.from_bytes(data[4:8], "little") - 8 < UNKNOWN_WAV_BYTES
    return bool(seconds < stated - 0.5)


def _with_ffmpeg(data: bytes, found: Format, program: str, target: str) -> bool:
    with tempfile.TemporaryFile() as source:
        source.write(data)
        source.flush()
        decoder = ffmpeg.Ffmpeg(program, source, found)
        if len(data) > LEAST_BYTES_TO_SEEK and decoder.goes_past(MAX_SECONDS):
            raise too_long()
        with contextlib.closing(decoder.samples()) as pieces:
            seconds = _write(pieces, target)
        if not seconds:
            raise ffmpeg.Failed(Message("no samples were found"))
    return decoder.has_met_damage


def _write(pieces: Iterator[bytes], target: str) -> float:
    """Returns the seconds. It stops at the limit, whatever the file has said of its length."""
    with open(target, "r+b") as file:
        file.truncate()
        for piece in pieces:
            if file.tell() + len(piece) > MAX_BYTES:
                raise too_long()
            file.write(piece)
        return file.tell() / SAMPLE_BYTES / SAMPLE_RATE
