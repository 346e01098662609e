"""Child processes that run `worker/main.py`, speak JSON lines and die with the console."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from .errors import ConsoleError
from .messages import Message
from .settings.schema import ModelSettings
from .worker import wire

JobResult = TypeVar("JobResult", bound=wire.Event)

WORKER_MAIN = Path(__file__).resolve().with_name("worker") / "main.py"
# The engine takes its options from these, so the user's shell must not reach it.
ENGINE_PREFIXES = ("KV_", "APC_", "MLX_VLM_", "MLX_CONSOLE_")
ENGINE_NAMES = (
    "MAX_KV_SIZE",
    "QUANTIZED_KV_START",
    "TOP_LOGPROBS_K",
    *(option.variable for option in ModelSettings.options.values() if option.variable),
)
# A line can carry a whole rendered prompt.
MAX_LINE_BYTES = 256 * 1024 * 1024
STOP_SECONDS = 5
LOG_TAIL_BYTES = 8000


def clean_environment() -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(ENGINE_PREFIXES) and name not in ENGINE_NAMES
    }
    return kept | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}


def tail(path: Path, size: int = LOG_TAIL_BYTES) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - size))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][-400:]


class Child:
    def __init__(self, process: asyncio.subprocess.Process, log: Path) -> None:
        self._process = process
        self.pid = process.pid
        self.log = log
        self.on_event: Callable[[wire.Event], None] = lambda event: None
        # The reason that it gave for giving up, if it did.
        self.failure: Message | None = None
        self.exited = asyncio.create_task(self._read())

    @classmethod
    async def start(
        cls, python: str, arguments: list[str], log: Path, environment: Mapping[str, str]
    ) -> "Child":
        with log.open("ab") as output:
            process = await asyncio.create_subprocess_exec(
                python, "-P", str(WORKER_MAIN), *arguments,
                stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE, stderr=output,
                env=dict(environment), limit=MAX_LINE_BYTES,
                start_new_session=True,  # so that Ctrl-C reaches the console alone
            )  # fmt: skip
        return cls(process, log)

    def send(self, command: wire.Command) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(wire.encode(command).encode() + b"\n")

    async def _read(self) -> int:
        assert self._process.stdout and self._process.stdin
        async for line in self._process.stdout:
            try:
                self._receive(wire.decode(line))
            except Exception:  # the pipe must be read on, or the worker blocks
                logging.exception("A worker's event could not be handled: %r", line[:200])
        code = await self._process.wait()
        self._signal(signal.SIGKILL)  # whatever it left behind
        self._process.stdin.close()
        return code

    def _receive(self, event: wire.Event) -> None:
        if isinstance(event, wire.Failed):
            self.failure = event.message
        else:
            self.on_event(event)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    async def stop(self) -> None:
        """SIGTERM first: SIGKILL is reported to leave Metal memory wired."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not self.exited.done():
                self._signal(number)
                await asyncio.wait([self.exited], timeout=STOP_SECONDS)

    def describe_exit(self) -> Message:
        code = self.exited.result()
        if code < 0:
            return Message("was killed by {signal}", signal=signal.Signals(-code).name)
        return Message("exited with status {status}", status=code)


async def run_job(
    arguments: list[str],
    result_type: type[JobResult],
    python: str = sys.executable,
    environment: Mapping[str, str] | None = None,
    tick: Callable[[], None] = lambda: None,
) -> JobResult:
    """Run one of `worker/jobs/` to its result. `tick` is called while it runs."""
    events: list[wire.Event] = []
    with tempfile.NamedTemporaryFile() as log:
        child = await Child.start(
            python, arguments, Path(log.name), environment or clean_environment()
        )
        child.on_event = events.append
        try:
            while not child.exited.done():
                tick()
                await asyncio.wait([child.exited], timeout=0.2)
        finally:
            await child.stop()
        for event in events:
            if isinstance(event, result_type):
                return event
        if child.failure:
            raise ConsoleError(child.failure)
        last_words = last_line(tail(child.log))
        if last_words:
            raise ConsoleError(Message.quote(last_words))
        raise ConsoleError(Message("The process {ending}.", ending=child.describe_exit()))
