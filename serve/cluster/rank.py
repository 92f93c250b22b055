"""The process of one rank. It lives only as long as its connection to the supervisor."""

import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from serve.cluster.channel import Channel
from serve.cluster.messages import ReplicaFailure
from serve.cluster.supervisor_link import SupervisorLink
from serve.errors import EngineError, StartupError

_EXIT_DELAY = 0.5  # seconds


def _main(connection: int, shared_memory: int) -> None:
    # A service manager may signal every process, while the server still has requests to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.excepthook = lambda failure: _die(failure.exc_value)
    link = SupervisorLink(Channel(socket.socket(fileno=connection)))
    try:
        from serve.cluster.bootstrap import run_rank  # PyTorch takes seconds to import

        gc.freeze()  # a full collection over its objects would stall a step
        run_rank(link.inbox.get(), link, shared_memory)
    except (StartupError, EngineError) as error:
        with suppress(EOFError):
            link.channel.send(ReplicaFailure(str(error)))
        _die(None)
    except BaseException as error:
        _die(error)


def _die(error: BaseException | None) -> NoReturn:
    # If another rank's death is the cause, the supervisor blames that one and ends us meanwhile.
    time.sleep(_EXIT_DELAY)
    if error and not isinstance(error, EOFError):
        traceback.print_exception(error)
    os._exit(1)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
