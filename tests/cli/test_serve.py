"""`lockstep serve` as a process: how it starts, and how it ends."""

import signal
import socket
import subprocess

import httpx
import psutil
import pytest

from tests.checkpoints import REAL_MODEL, save_model
from tests.server import COMMAND, running_server, wait_for

ENDLESS = {"prompt": [5], "max_tokens": 900_000, "ignore_eos": True}


def failure(*arguments):
    done = subprocess.run([*COMMAND, "serve", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    return line


def gone(processes):
    return not psutil.wait_procs(processes, timeout=0)[1] or all(
        process.status() == psutil.STATUS_ZOMBIE for process in processes
    )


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


def test_the_real_model_streams_chat_and_ctrl_c_ends_it_quietly():
    with running_server(REAL_MODEL) as server:
        chunks = server.client.chat.completions.create(
            model=REAL_MODEL,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=12,
            stream=True,
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        children = server.children
        server.process.send_signal(signal.SIGINT)
        server.process.wait(30)
        wait_for(lambda: gone(children))
        assert "Traceback" not in server.log.read_text()


def test_a_client_that_hangs_up_frees_its_place_and_a_killed_parent_leaves_no_child(tmp_path):
    folder = save_model(tmp_path, max_position_embeddings=10**6)
    with running_server(folder, "--max-num-seqs", "1") as server:
        url = f"{server.url}/v1/completions"
        with httpx.stream("POST", url, json=ENDLESS | {"stream": True}):
            for queued in (ENDLESS, ENDLESS | {"stream": True}):
                with pytest.raises(httpx.ReadTimeout):
                    httpx.post(url, json=queued, timeout=0.5)
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(url, json=ENDLESS, timeout=0.5)
        assert httpx.post(url, json={"prompt": [5]}, timeout=60).status_code == 200

        children = server.children
        server.process.kill()
        assert children
        wait_for(lambda: gone(children))
