"""A real `lockstep serve` on a free port of the loopback interface."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from serve.cli.api_keys import KEY_VARIABLES

COMMAND = [sys.executable, "-m", "serve"]
ENDLESS = {"prompt": [5], "max_tokens": 900_000, "ignore_eos": True}


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str
    model: str
    key: str = "unused"

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=60)

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}

    def post(self, path="/v1/completions", timeout=60, **options):
        options["headers"] = self.headers | options.get("headers", {})
        return httpx.post(self.url + path, timeout=timeout, **options)

    def stream(self, body):
        """A completion that stays open until its `with` ends."""
        url, body = f"{self.url}/v1/completions", body | {"stream": True}
        return httpx.stream("POST", url, json=body, headers=self.headers, timeout=60)

    def samples(self):
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics", timeout=60).text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name):
        [value] = [sample.value for sample in self.samples() if sample.name == f"vllm:{name}"]
        return value

    def wait_for_load(self, running, waiting):
        names = ("num_requests_running", "num_requests_waiting")
        wait_for(lambda: [self.metric(name) for name in names] == [running, waiting])


def environment(**variables):
    """Without any API key that the developer has set."""
    return {k: v for k, v in os.environ.items() if k not in KEY_VARIABLES} | variables


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


@contextmanager
def running_server(model, *flags, **variables):
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        command = [*COMMAND, "serve", str(model), "--port", "0", *flags]
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment(**variables))

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"at (http://\S+)/v1", log.read_text())

        try:
            yield Server(process, log, wait_for(address)[1], str(model))
        finally:
            process.kill()
            process.wait()
