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
    def anthropic(self):
        import anthropic  # it is slow to import, and few tests need it

        return anthropic.Anthropic(base_url=self.url, api_key=self.key, max_retries=0, timeout=60)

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

    def probe(self, *paths):
        """The status of each, asked for without a key."""
        return [httpx.get(self.url + path, timeout=60).status_code for path in paths]

    def by_label(self, name, label):
        return {each.labels[label]: each.value for each in self.samples() if each.name == name}

    def state(self):
        [state] = [k for k, on in self.by_label("lockstep:engine_state", "state").items() if on]
        return state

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
def started_server(model, *flags, ulimit=None, **variables):
    """Yields once it has its port, before the model has loaded."""
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        command = [*COMMAND, "serve", str(model), "--port", "0", *flags]
        if ulimit:
            command = ["sh", "-c", f'{ulimit} && exec "$@"', "sh", *command]
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment(**variables))

        def listeners():
            assert process.poll() is None, log.read_text()
            sockets = psutil.Process(process.pid).net_connections()
            return [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]

        try:
            host, port = wait_for(listeners)[0]
            yield Server(process, log, f"http://{host}:{port}", str(model))
        finally:
            process.kill()
            process.wait()


@contextmanager
def running_server(model, *flags, **options):
    with started_server(model, *flags, **options) as server:

        def address():
            assert server.process.poll() is None, server.log.read_text()
            return re.search(r"at (http://\S+)/v1", server.log.read_text())

        server.url = wait_for(address)[1]
        yield server
