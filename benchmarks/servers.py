"""Runs `lockstep serve` on a free loopback port, for the scripts in this folder."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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


class Usage(NamedTuple):
    mebibytes: int
    descriptors: int
    processes: int


def usage(server: psutil.Process) -> Usage:
    processes, memory, descriptors = [server, *server.children(recursive=True)], 0, 0
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it has just been killed
            memory += process.memory_info().rss
            descriptors += process.num_fds()
    return Usage(memory >> 20, descriptors, len(processes))


@contextmanager
def running_server(model: str, *flags: str) -> Iterator[Server]:
    """Yields as soon as its model is loaded. Its log is kept."""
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
