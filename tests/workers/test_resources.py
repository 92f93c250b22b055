import os

import psutil
import pytest

from serve import LLM
from serve.workers import memory
from serve.workers.resources import available_memory, cpus_for, thread_count

MIB = 2**20
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000",
    "sys/fs/cgroup/pod/memory.max": 500 * MIB,
    "sys/fs/cgroup/pod/memory.current": 300 * MIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon 5\nactive_file {40 * MIB}\ninactive_file {60 * MIB}",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/app/memory.max": "max",
}
# A container sees its own group at the mount's root, whatever path the kernel reports.
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n1:name=systemd:/",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 350000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 500 * MIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 300 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {100 * MIB}",
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)

    def build(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return build


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_cgroup_limits_bound_threads_and_memory(machine, files):
    root = machine(files)
    assert (thread_count(root), available_memory(root)) == (3, 300 * MIB)


def test_without_a_quota_there_is_a_thread_for_each_physical_core(machine):
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {topology.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    unlimited = VERSION_1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1}
    assert thread_count(machine(files | unlimited)) == 8


def test_ranks_divide_the_cores_and_none_spans_two_numa_nodes(tmp_path, monkeypatch):
    for cpu in range(12):  # six cores of two threads, three on each node
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 6 // 3}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 6},{cpu % 6 + 6}")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(12)), raising=False)
    shares = [sorted(cpus_for(rank, 3, tmp_path)) for rank in range(3)]
    assert shares == [[0, 6], [1, 2, 7, 8], [3, 4, 5, 9, 10, 11]]
    assert cpus_for(0, 7, tmp_path) == set()


def test_the_pool_takes_half_of_the_free_memory(tiny, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 6 * MIB)
    assert (
        LLM(tiny, kv_cache_dtype="float16")._backend.engine.executor.capacity.num_blocks
        == 3 * MIB // 3072
    )


def test_untouched_kv_is_not_resident(tiny, llm):
    llm.generate("Hello", use_tqdm=False)
    before = psutil.Process().memory_info()
    large = LLM(tiny, kv_cache_memory_bytes=1024 * MIB)
    large.generate("Hello", use_tqdm=False)
    after = psutil.Process().memory_info()
    assert after.rss - before.rss < 256 * MIB < after.vms - before.vms
