"""The worker processes that a test has started."""

from contextlib import suppress

import psutil


def workers(parent=None):
    """Oldest first."""
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] if "serve.cluster.rank" in child.cmdline() else []
    return sorted(found, key=lambda process: process.create_time())


def gone(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True
