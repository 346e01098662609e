"""Run one rank, report on it from outside, and end it when the console goes or falls silent.

The rank could not do this itself: while it waits for the others, MLX may hold Python's lock.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from .. import darwin, wire
from ..channel import Channel
from ..group.terms import LEASE_SECONDS, RankEnded, Renew, Vitals

MAIN = Path(__file__).parent.with_name("main.py")
TICK_SECONDS = 0.1
STOP_SECONDS = 3
CAFFEINATE = "/usr/bin/caffeinate"
# Of the fields after the name in /proc/PID/stat.
USER_TIME, SYSTEM_TIME, RESIDENT_PAGES = 11, 12, 21


class Keeper:
    def __init__(self, name: str, arguments: tuple[str, ...]) -> None:
        self._name = name
        self._must_end = False
        self._silent_ticks = 0
        self._last_words = ""
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: self._end())
        self._channel = Channel(on_close=self._end)
        pipe = subprocess.PIPE
        self.rank = subprocess.Popen(
            [sys.executable, "-P", MAIN, "serve", *arguments], stdin=pipe, stdout=pipe, stderr=pipe
        )

    def _end(self) -> None:
        self._must_end = True

    def run(self) -> None:
        """Only other threads write, since a write to a cut link never returns."""
        _start(self._pass_commands)
        _start(self._send_vitals)
        readers = [_start(self._pass_events), _start(self._pass_log)]
        while self.rank.poll() is None and not self._must_end:
            time.sleep(TICK_SECONDS)
            self._silent_ticks += 1
            if self._silent_ticks * TICK_SECONDS > LEASE_SECONDS:
                self._end()
        was_told = self.rank.poll() is None
        status = self._stop_rank()
        if not was_told:
            for reader in readers:
                reader.join(1)
            _start(lambda: self._channel.send(RankEnded(status, self._last_words))).join(1)

    def _stop_rank(self) -> int:
        """SIGTERM first: SIGKILL is reported to leave Metal memory wired."""
        self.rank.terminate()
        self.rank.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.rank.wait(STOP_SECONDS)
        self.rank.kill()
        return self.rank.wait()

    def _pass_commands(self) -> None:
        assert self.rank.stdin
        while True:
            command = self._channel.receive()
            self._silent_ticks = 0
            if not isinstance(command, Renew):
                with contextlib.suppress(BrokenPipeError):
                    self.rank.stdin.write(wire.encode(command).encode() + b"\n")
                    self.rank.stdin.flush()

    def _pass_events(self) -> None:
        assert self.rank.stdout
        for line in self.rank.stdout:
            if line.startswith(wire.OPENING) and line.endswith(b"\n"):
                self._channel.send(wire.decode(line))

    def _pass_log(self) -> None:
        """All ranks write to one log, so each line says whose it is."""
        assert self.rank.stderr
        for data in self.rank.stderr:
            line = data.decode(errors="replace").rstrip()
            self._last_words = line[-400:] or self._last_words
            with contextlib.suppress(OSError):
                os.write(2, f"[{self._name}] {line}\n".encode())

    def _send_vitals(self) -> None:
        while True:
            self._channel.send(vitals(self.rank.pid))
            time.sleep(TICK_SECONDS)


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def vitals(pid: int) -> Vitals:
    if sys.platform == "darwin":
        return Vitals(pid, darwin.footprint(pid), darwin.cpu_time(pid))
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return Vitals(pid, None, None)
    memory = int(fields[RESIDENT_PAGES]) * os.sysconf("SC_PAGE_SIZE")
    return Vitals(pid, memory or None, int(fields[USER_TIME]) + int(fields[SYSTEM_TIME]))


def main(name: str, native_folder: str, blas_file: str) -> None:
    keeper = Keeper(name, (os.path.abspath(native_folder), blas_file))
    if sys.platform == "darwin":  # a machine that falls asleep breaks its group
        quiet = subprocess.DEVNULL
        command = [CAFFEINATE, "-i", "-w", str(keeper.rank.pid)]
        subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
    keeper.run()
    os._exit(0)  # a thread may be stuck in a write
