"""The process of one rank. It lives only as long as its connection to the supervisor."""

import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from typing import NoReturn

from serve.cluster.channel import Channel
from serve.cluster.messages import ReplicaFailure
from serve.cluster.supervisor_link import SupervisorLink
from serve.errors import EngineError, StartupError, describe_error

_EXIT_DELAY = 0.5  # seconds


def main(connection: int, shared_memory: int) -> NoReturn:
    # A service manager may signal every process, while the server still has requests to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    channel = Channel(socket.socket(fileno=connection))
    threading.excepthook = lambda failure: _exit(channel, failure.exc_value or SystemExit())
    try:
        link = SupervisorLink(channel)
        from serve.cluster.bootstrap import run_rank  # PyTorch takes seconds to import

        gc.freeze()  # a full collection over its objects would stall a step
        run_rank(link.inbox.get(), link, shared_memory)
    except BaseException as error:
        _exit(channel, error)


def _exit(supervisor: Channel, error: BaseException) -> NoReturn:
    """Tell the supervisor why, unless the reason may be the death of another rank."""
    try:
        if isinstance(error, StartupError | EngineError):
            supervisor.send(ReplicaFailure(str(error)))
        # If another rank has died, the supervisor blames that one and ends us meanwhile.
        time.sleep(_EXIT_DELAY)
        if not isinstance(error, StartupError | EngineError | EOFError):
            traceback.print_exception(error)
            supervisor.send(ReplicaFailure(f"a worker failed: {describe_error(error)}"))
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
