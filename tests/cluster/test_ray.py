"""On a real cluster of two nodes, in a network namespace: Ray would otherwise call out."""

import os
import shutil
import subprocess
import sys

import pytest

from serve.config import Config

# A namespace for processes too, so that all that Ray starts ends with the test.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def test_stages_on_two_nodes_match_one_machine_and_outlive_a_worker(dense):
    pytest.importorskip("ray")
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        assert not os.environ.get("CI"), "CI must run this test"
        pytest.skip("needs unshare, and the right to make namespaces")
    command = [*UNSHARE, sys.executable, "-m", "tests.cluster.ray_scenario", dense]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("options", "bundle"),
    [({}, {"CPU": 2, "GPU": 2}), ({"device": "cpu"}, {"CPU": 8}), ({"kernels": "cpu"}, {"CPU": 8})],
    ids=str,
)
def test_gpus_are_reserved_only_for_ranks_that_will_use_them(monkeypatch, options, bundle):
    ray = pytest.importorskip("ray")
    from serve.cluster.ray_launcher import _bundle

    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 8, "GPU": 4}}])
    assert _bundle(Config("", tensor_parallel_size=2, **options), 1) == bundle
