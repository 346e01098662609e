"""Run another server's command, and end it when the console goes away."""

import os
import signal
import subprocess
import sys
import time

from ..channel import Channel

GRACE_SECONDS = 3


def _stop_group() -> None:
    """This process leads the group, so the last signal ends it too."""
    os.killpg(0, signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


def main(folder: str, *command: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # stay until the server has gone
    Channel(on_close=_stop_group)
    try:
        os.chdir(folder)
    except OSError:
        print(f"The command's folder {folder} is gone: relative paths may fail.", file=sys.stderr)
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"{command[0]} cannot be started: {error.strerror}")
    sys.exit(abs(server.wait()))
