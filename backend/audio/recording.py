"""A file's decoded samples, which wait on the disk and are read a window at a time."""

import os
import shutil
import tempfile
from typing import ClassVar

from ..bounded.work import Work
from ..common.units import GB, MB
from ..errors import QueueFull
from ..portable.bounds import Bounds, Exceeded
from ..wire.messages import Message
from ..wire.speech import SAMPLE_BYTES, SAMPLE_RATE, WINDOW_SAMPLES
from . import decoding, formats

DECODE = Work(decoding.decode, Bounds(seconds=300, bytes=600 * MB))
# Of all recordings together. It is 35 hours.
TOTAL_BYTES = 4 * GB
# A console that an app or a service has started may lack Homebrew's folders in its PATH.
OTHER_FFMPEG_FOLDERS = "/opt/homebrew/bin:/usr/local/bin"


class Recording:
    _total_bytes: ClassVar[int] = 0

    def __init__(self, descriptor: int, is_damaged: bool) -> None:
        self.is_damaged = is_damaged
        self.samples = os.fstat(descriptor).st_size // SAMPLE_BYTES
        self._descriptor = descriptor
        Recording._total_bytes += self.samples * SAMPLE_BYTES

    @classmethod
    async def of(cls, data: bytes, key_id: str) -> "Recording":
        """Its file has no name once it is written, and so ends with the console at the latest."""
        found = formats.recognise(data)
        program = shutil.which("ffmpeg") or shutil.which("ffmpeg", path=OTHER_FFMPEG_FOLDERS)
        if found.needs_ffmpeg and program is None:
            reason = Message(
                "{format} audio needs ffmpeg, which the console's machine does not have. Install "
                "it there, or send WAV, FLAC or MP3.",
                format=found.name,
            )
            raise formats.refusal(reason, "ffmpeg_missing")
        with tempfile.NamedTemporaryFile(prefix="mlx-console-audio-") as file:
            try:
                is_damaged = await DECODE.run(key_id, data, found, program, file.name)
            except Exceeded as error:
                reason = Message("It cannot be read: {cause}.", cause=error.reason)
                raise formats.refusal(reason) from None
            if cls._total_bytes + os.fstat(file.fileno()).st_size > TOTAL_BYTES:
                raise QueueFull(
                    Message("Too many hours of audio are waiting. Send this again later.")
                )
            return cls(os.dup(file.fileno()), is_damaged)

    @property
    def seconds(self) -> float:
        return self.samples / SAMPLE_RATE

    def window_from(self, sample: int) -> bytes:
        return os.pread(self._descriptor, WINDOW_SAMPLES * SAMPLE_BYTES, sample * SAMPLE_BYTES)

    def close(self) -> None:
        Recording._total_bytes -= self.samples * SAMPLE_BYTES
        os.close(self._descriptor)
