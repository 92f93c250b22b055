"""Run by test_ray.py, inside its namespace."""

import fcntl
import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from serve import LLM, SamplingParams

HEAD, SECOND = "10.77.0.1", "10.77.0.2"
PROMPTS = [{"prompt_token_ids": list(range(2, 9 + 20 * i))} for i in range(4)]
PARAMS = SamplingParams(seed=1, max_tokens=10, logprobs=1)
SET_FLAGS, SET_ADDRESS, UP = 0x8914, 0x8916, 1


def make_network():
    """Loopback with an address for each node, and no route to anywhere else."""
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == []
    with socket.socket() as control:
        fcntl.ioctl(control, SET_FLAGS, struct.pack("16sH14x", b"lo", UP))
        for alias, address in (b"lo:1", HEAD), (b"lo:2", SECOND):
            request = struct.pack("16sH2x4s8x", alias, socket.AF_INET, socket.inet_aton(address))
            fcntl.ioctl(control, SET_ADDRESS, request)


def start_cluster(folder):
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ADDRESS=f"{HEAD}:6379", RAY_TMPDIR=folder)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    ray = [Path(sys.executable).with_name("ray"), "start", "--disable-usage-stats", "--num-cpus=2"]
    ray += ["--object-store-memory=80000000", f"--plasma-directory={folder}"]
    head = ["--head", f"--node-ip-address={HEAD}", "--include-dashboard=false"]
    subprocess.run(ray + head, check=True)
    subprocess.run([*ray, f"--address={HEAD}:6379", f"--node-ip-address={SECOND}"], check=True)


def outputs(llm):
    return [each.outputs for each in llm.generate(PROMPTS, PARAMS, use_tqdm=False)]


def ranks():
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if "serve.cluster.rank" in (each.info["cmdline"] or ())]


def node_of(rank):
    raylet = next(each for each in rank.parents() if each.name() == "raylet")
    return next(part for part in raylet.cmdline() if part.startswith("--node_ip_address"))


def main(model):
    options = {"distributed_executor_backend": "ray"}
    with pytest.raises(ValueError, match=r"1 group\(s\) of 3 CPU.* machines have 2, 2"):
        LLM(model, tensor_parallel_size=3, **options)
    with LLM(model, tensor_parallel_size=2) as local:
        expected = outputs(local)
    with LLM(model, tensor_parallel_size=2, pipeline_parallel_size=2, **options) as llm:
        assert outputs(llm) == expected
        stages = {rank.ppid(): node_of(rank) for rank in ranks()}
        assert (len(ranks()), len(stages), len(set(stages.values()))) == (4, 2, 2)
        ranks()[-1].kill()
        assert outputs(llm) == expected
    assert not ranks()


if __name__ == "__main__":
    make_network()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        start_cluster(scratch)
        main(sys.argv[1])
