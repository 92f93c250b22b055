"""The cores and memory that this process may really use, inside a container or not."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def thread_count(root: Path = Path("/")) -> int:
    """One for each physical core that is ours, unless OMP_NUM_THREADS says otherwise."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    quota = min(_cpu_quotas(root), default=math.inf)
    return max(1, int(min(_physical_cores(root), quota)))


def available_memory(root: Path = Path("/")) -> int:
    return max(0, min([psutil.virtual_memory().available, *_memory_headrooms(root)]))


def _physical_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cpus = root / "sys/devices/system/cpu"
    siblings = {
        _read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    return len(siblings)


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
