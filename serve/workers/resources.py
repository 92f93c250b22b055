"""The cores and memory that this process may really use, inside a container or not."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CPUS = "sys/devices/system/cpu"


def thread_count(root: Path = Path("/"), ranks: int = 1) -> int:
    """Each rank's share of the physical cores that are ours, unless OMP_NUM_THREADS is set."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    quota = min(_cpu_quotas(root), default=math.inf)
    cores = len(_cores(root)) or psutil.cpu_count(logical=False) or 1
    return max(1, int(min(cores, quota) / ranks))


def cpus_for(index: int, ranks: int, root: Path = Path("/")) -> set[int]:
    """Cores of its own for one of a machine's ranks, in one NUMA node. None if they are too few."""
    nodes: dict[str, list[list[int]]] = {}
    for core in _cores(root):
        link = next((root / _CPUS / f"cpu{core[0]}").glob("node*"), Path())
        nodes.setdefault(link.name, []).append(core)
    counts = dict.fromkeys(nodes, 0)
    if sum(map(len, nodes.values())) < ranks:
        return set()
    for _ in range(ranks):  # each goes where it gets the most cores
        counts[max(nodes, key=lambda node: len(nodes[node]) / (counts[node] + 1))] += 1
    node, nth = [(node, nth) for node in nodes for nth in range(counts[node])][index]
    cores, count = nodes[node], counts[node]
    ours = cores[len(cores) * nth // count : len(cores) * (nth + 1) // count]
    return {cpu for core in ours for cpu in core}


def available_memory(root: Path = Path("/")) -> int:
    return max(0, min([psutil.virtual_memory().available, *_memory_headrooms(root)]))


def _cores(root: Path) -> list[list[int]]:
    """The physical cores that we may run on, each as its logical CPUs. None off Linux."""
    cores: dict[str | int, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        siblings = _read(root / _CPUS / f"cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or cpu, []).append(cpu)
    return list(cores.values())


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:  # version 1
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdecimal():
            yield int(quota) / int(period)


def _memory_headrooms(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if not limit.isdecimal():
            continue
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0
        stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        # Cached files, such as the checkpoint just read, are given up on demand.
        cached = sum(
            int(stats.get(f"total_{name}") or stats.get(name) or 0)
            for name in ("active_file", "inactive_file")
        )
        yield int(limit) - int(used) + cached


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, any of which may hold the tightest limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controllers and controller)
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
