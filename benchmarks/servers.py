"""Runs `lockstep serve` on a free loopback port, for the scripts in this folder."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil


class Server(NamedTuple):
    process: psutil.Process
    port: int
    log: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def running_server(model: str, *flags: str) -> Iterator[Server]:
    """Yields as soon as it answers. Its log is kept."""
    log = Path(tempfile.mkdtemp(prefix="lockstep-")) / "server.log"
    command = [sys.executable, "-m", "serve", "serve", model, "--port", "0", *flags]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            while not (address := re.search(r":(\d+)/v1", log.read_text())):
                if process.poll() is not None:
                    sys.exit(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.02)
            yield Server(psutil.Process(process.pid), int(address[1]), log)
        finally:
            process.terminate()
