"""A real `lockstep serve` on a free port of the loopback interface."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil

COMMAND = [sys.executable, "-m", "serve"]


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str
    model: str

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=60)

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


@contextmanager
def running_server(model, *flags):
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        command = [*COMMAND, "serve", str(model), "--port", "0", *flags]
        process = subprocess.Popen(command, stdout=file, stderr=file)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"at (http://\S+)/v1", log.read_text())

        try:
            yield Server(process, log, wait_for(address)[1], str(model))
        finally:
            process.kill()
            process.wait()
