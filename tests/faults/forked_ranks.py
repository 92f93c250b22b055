"""Real worker processes that start at once, as forks of a server that has imported PyTorch."""

import multiprocessing
import os
import subprocess
from multiprocessing.connection import Connection

from serve.cluster import rank
from tests.faults.injection import Injector

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "serve.cluster.bootstrap", __name__])


class ForkedRanks:
    """Stands in for the `subprocess` module in the launcher."""

    DEVNULL = subprocess.DEVNULL

    def __init__(self, injector):
        self.started = []
        self.alone = True  # whether a replica has one rank, which need not wait before it exits
        self._folder = injector.folder

    def Popen(self, command, pass_fds, **options):
        connection, shared = (Connection(os.dup(each)) for each in pass_fds)
        with connection, shared:
            process = _Rank(self._folder, self.alone, connection, shared)
            process.start()
        self.started.append(process)
        return process

    def running(self):
        return [each for each in self.started if each.code is None]


class _Rank(_CONTEXT.Process):
    code = None

    def __init__(self, *arguments):
        super().__init__(target=_main, args=arguments, daemon=True)

    def wait(self):
        self.join()
        self.code = self.exitcode
        self.close()
        return self.code


def _main(folder, alone, connection, shared):
    Injector(folder).install(setattr)
    if alone:
        rank._EXIT_DELAY = 0
    rank.main(connection.fileno(), shared.fileno())
