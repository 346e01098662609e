"""Decode with ffmpeg, which is given the one file and can open nothing else."""

import contextlib
import subprocess
import tempfile
import threading
from collections.abc import Generator, Iterator
from typing import IO

from ..common.units import MB
from ..portable import bounds
from ..wire.messages import Message
from ..wire.speech import SAMPLE_RATE
from .formats import Format

PIECE_BYTES = 1 << 16
BOUNDS = bounds.Bounds(seconds=300, bytes=600 * MB)


class Failed(Exception):
    """With ffmpeg's own words."""


class Ffmpeg:
    def __init__(self, program: str, source: IO[bytes], found: Format) -> None:
        """`source` is a file and not a pipe, since an MP4 may have its index at its end."""
        self.has_met_damage = False
        self._program = program
        self._source = source
        self._found = found

    def samples(self) -> Generator[bytes, None, None]:
        with tempfile.TemporaryFile() as log:
            with self._running(log, [], []) as process:
                assert process.stdout
                while piece := process.stdout.read(PIECE_BYTES):
                    yield piece
                status = process.wait()
            log.seek(0)
            complaints = log.read(2000).decode(errors="replace").splitlines()
        if status < 0:
            raise Failed(Message("it crashed ffmpeg, or took it too much time or memory"))
        if status:
            raise Failed(complaints[0].rpartition("] ")[2].rstrip(".") if complaints else status)
        self.has_met_damage = bool(complaints)

    def goes_past(self, seconds: int) -> bool:
        """It seeks, and does not decode what comes before."""
        # A second ffmpeg shares the descriptor's position on macOS, so call this before `samples`.
        seek = ["-copyts", "-start_at_zero", "-ss", str(seconds)]
        # In Ogg and MPEG, a seek past the end gives the last samples.
        only_later = ["-af", f"atrim=start={seconds}"]
        with self._running(subprocess.DEVNULL, seek, only_later) as process:
            assert process.stdout
            return bool(process.stdout.read(1))

    @contextlib.contextmanager
    def _running(
        self, log: IO[bytes] | int, for_input: list[str], for_output: list[str]
    ) -> Iterator[subprocess.Popen[bytes]]:
        command = [
            self._program, "-nostdin", "-loglevel", "error", "-timelimit", str(int(BOUNDS.seconds)),
            "-max_alloc", str(BOUNDS.bytes), "-threads", "1", "-protocol_whitelist", "file",
            "-f", self._found.demuxer, *for_input, "-i", "file:/dev/stdin", *for_output,
            "-map", "0:a:0", "-ac", "1", "-ar", str(SAMPLE_RATE), "-f", "s16le", "pipe:1",
        ]  # fmt: skip
        self._source.seek(0)
        with subprocess.Popen(
            command, stdin=self._source, stdout=subprocess.PIPE, stderr=log
        ) as process:
            done = threading.Event()
            threading.Thread(target=_watch_memory, args=(process, done), daemon=True).start()
            try:
                yield process
            finally:
                done.set()
                process.kill()


def _watch_memory(process: subprocess.Popen[bytes], done: threading.Event) -> None:
    while not done.wait(bounds.LOOK_SECONDS):
        if bounds.memory_of(process.pid) > BOUNDS.bytes:
            process.kill()
