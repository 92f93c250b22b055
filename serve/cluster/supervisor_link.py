"""A rank's connection to its supervisor, and the heartbeat that shows it to be alive."""

import math
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

from serve.cluster.channel import Channel
from serve.cluster.messages import (
    AbortRequests,
    AddRequests,
    Heartbeat,
    Rendezvous,
    ReplicaFailure,
    Start,
)
from serve.config import Config
from serve.core.commands import EngineCommand

_BEATS_PER_TIMEOUT = 4


class SupervisorLink:
    """Receives a rank's messages into `inbox`, and sends its heartbeats.

    Both happen on threads of their own, whatever the main thread is busy with.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._step_began = math.inf
        threading.Thread(target=self._listen, daemon=True).start()

    @contextmanager
    def step_deadline(self) -> Iterator[None]:
        """The replica fails if the block lasts longer than `step_timeout`."""
        self._step_began = time.monotonic()
        try:
            yield
        finally:
            self._step_began = math.inf

    def _listen(self) -> None:
        start = self.channel.receive(Start)
        threading.Thread(target=self._send_heartbeats, args=[start.config], daemon=True).start()
        self.inbox.put(start)
        kinds = AddRequests, AbortRequests, Rendezvous, *get_args(EngineCommand)
        while True:
            self.inbox.put(self.channel.receive(*kinds))

    def _send_heartbeats(self, config: Config) -> None:
        while time.monotonic() - self._step_began < config.step_timeout:
            self.channel.send(Heartbeat())
            time.sleep(config.worker_timeout / _BEATS_PER_TIMEOUT)
        self.channel.send(ReplicaFailure(f"a step took over {config.step_timeout:g} seconds"))
