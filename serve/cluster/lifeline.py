"""A rank's connection to its supervisor, and the heartbeat that shows it to be alive."""

import math
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

from serve.cluster.channel import Channel
from serve.cluster.messages import Beat, Lost, Meet, Start, Work
from serve.config import Config
from serve.core.commands import EngineCommand

_BEATS_PER_TIMEOUT = 4


class Lifeline:
    """Its threads go on whatever the main thread is busy with."""

    def __init__(self, supervisor: Channel) -> None:
        self.supervisor = supervisor
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._step_began = math.inf
        threading.Thread(target=self._listen, daemon=True).start()

    @contextmanager
    def watched(self) -> Iterator[None]:
        self._step_began = time.monotonic()
        try:
            yield
        finally:
            self._step_began = math.inf

    def _listen(self) -> None:
        start = self.supervisor.receive(Start)
        threading.Thread(target=self._beat, args=[start.config], daemon=True).start()
        self.inbox.put(start)
        while True:
            self.inbox.put(self.supervisor.receive(Work, Meet, *get_args(EngineCommand)))

    def _beat(self, config: Config) -> None:
        while time.monotonic() - self._step_began < config.step_timeout:
            self.supervisor.send(Beat())
            time.sleep(config.worker_timeout / _BEATS_PER_TIMEOUT)
        self.supervisor.send(Lost(f"a step took over {config.step_timeout:g} seconds"))
