"""`lockstep serve` as a process: how it starts, and how it ends."""

import json
import signal
import socket
import subprocess
from contextlib import ExitStack

import httpx
import pytest

from tests.checkpoints import REAL_MODEL
from tests.processes import gone
from tests.server import COMMAND, ENDLESS, environment, running_server, wait_for


def failure(*arguments, **variables):
    command = [*COMMAND, "serve", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**variables))
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    return line


def last_event(response):
    *_, last, done = filter(None, response.iter_lines())
    assert done == "data: [DONE]"
    return json.loads(last.removeprefix("data: "))


def test_a_taken_port_gives_one_line(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is already in use" in failure(tiny, "--port", port)


def test_an_unknown_model_gives_one_line(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "'nobody/nothing'" in failure("nobody/nothing", "--port", 0)


def test_an_unsupported_architecture_gives_one_line(edited):
    folder = edited(model_type="gpt2", architectures=["GPT2LMHeadModel"])
    assert "GPT2LMHeadModel" in failure(folder, "--port", 0)


def test_a_truncated_checkpoint_gives_one_line(edited):
    file = edited() / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1000])
    assert "truncated" in failure(file.parent, "--port", 0)


def test_an_empty_key_does_not_open_the_server(tiny):
    assert "--api-key is empty" in failure(tiny, "--api-key", "")
    assert "LOCKSTEP_API_KEY is empty" in failure(tiny, LOCKSTEP_API_KEY="")


def test_rollout_control_is_refused_without_a_key(tiny):
    assert "needs --api-key" in failure(tiny, "--enable-rollout-control")


def test_the_real_model_streams_chat_and_ctrl_c_ends_it_quietly():
    with running_server(REAL_MODEL, "--shutdown-timeout", "0") as server:
        chunks = server.client.chat.completions.create(
            model=REAL_MODEL,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=12,
            stream=True,
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        preflight = {"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
        response = httpx.options(f"{server.url}/v1/completions", headers=preflight)
        assert "access-control-allow-origin" not in response.headers

        children = server.children
        with server.stream(ENDLESS | {"max_tokens": 4000}) as overdue:
            server.process.send_signal(signal.SIGINT)
            assert "error" in last_event(overdue)
        assert server.process.wait(60) == 0
        wait_for(lambda: gone(children))
        assert "Traceback" not in server.log.read_text()


def test_sigterm_lets_open_requests_finish_and_ctrl_c_then_ends_the_rest(roomy):
    flags = ("--max-num-seqs", "1", "--shutdown-timeout", "600")
    with running_server(roomy, *flags, VLLM_API_KEY="old") as server, ExitStack() as streams:
        assert server.post(json={"prompt": [5]}).status_code == 401
        server.key = "old"
        with server.stream(ENDLESS):
            short = streams.enter_context(server.stream(ENDLESS | {"max_tokens": 9}))
            endless = streams.enter_context(server.stream(ENDLESS))
            server.wait_for_load(running=1, waiting=2)
            server.process.terminate()
            wait_for(lambda: "Open requests (3)" in server.log.read_text())
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{server.url}/health")
            assert server.probe("/livez", "/readyz") == [200, 503]
            assert "draining" in httpx.get(f"{server.url}/readyz").text
            assert server.state() == "draining"
            with pytest.raises(httpx.TransportError):
                server.post(json={"prompt": [5]})
        assert last_event(short)["choices"][0]["finish_reason"] == "length"

        server.process.send_signal(signal.SIGINT)
        assert "error" in last_event(endless)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


def test_a_killed_parent_leaves_no_child(roomy):
    with running_server(roomy) as server, server.stream(ENDLESS):
        children = server.children
        server.process.kill()
        assert children
        wait_for(lambda: gone(children))
