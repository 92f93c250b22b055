"""Keeps the replicas running, and presents them as one engine that does not die."""

import logging
import queue
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from serve.cluster.hosts import Hosts, LocalHosts
from serve.cluster.ledger import Ledger
from serve.cluster.messages import Done, Lost, Progress, Ready, Start, Work
from serve.cluster.replica import News, Replica
from serve.config import Config
from serve.core.commands import EngineCommand, EngineState, SetState, Shutdown
from serve.engine.requests import Capacity, Request, Update
from serve.engine.stats import Stats
from serve.errors import EngineError, StartupError
from serve.models.description import ModelDescription

logger = logging.getLogger(__name__)

_RESTART_ATTEMPTS = 3


@dataclass(slots=True)
class _Post:
    """What outlasts the replicas that fill it in turn."""

    replica: Replica
    up: bool = False
    first: Ready | None = None
    failed_starts: int = 0
    stats: Stats = field(default_factory=Stats)
    unanswered: int = 0  # controls


class Supervisor:
    """Create it early: the workers import PyTorch while the caller reads the model."""

    def __init__(self, config: Config, streaming: bool) -> None:
        self.failure: str | None = None  # why it can serve no more
        self._config, self._streaming = config, streaming
        self._hosts = _open_hosts(config)
        self._closing, self._closed = threading.Lock(), False
        self._changed = threading.Condition()  # its lock is over all that follows
        self._state: EngineState | None = None
        self._ledger = Ledger()
        self._past = Stats()  # the totals of replicas that have ended
        self._cause = self._refusal = ""  # of the latest loss, and of the current control
        self._updates: queue.SimpleQueue[list[Update] | None] = queue.SimpleQueue()
        with self._changed:
            self._posts = [_Post(self._launch(i)) for i in range(config.data_parallel_size)]

    def load(self, model: ModelDescription) -> None:
        with self._changed:
            self._state = EngineState(model)
            for post in self._posts:
                self._start(post)

    def wait_until_ready(self) -> Capacity:
        with self._changed:
            self._changed.wait_for(lambda: self.failure or all(p.first for p in self._posts))
            if self.failure:
                raise StartupError(self.failure)
            firsts = [post.first for post in self._posts if post.first]
        logger.info("Running on %s", firsts[0].footprint.arithmetic)
        return min((first.capacity for first in firsts), key=lambda capacity: capacity.num_blocks)

    @property
    def trouble(self) -> str | None:
        if self.failure or any(post.replica.ready for post in self._posts):
            return self.failure
        return "The workers are restarting. Open requests will carry on."

    @property
    def stats(self) -> Stats:
        with self._changed:
            total = sum((post.stats for post in self._posts), self._past)
            total.waiting += self._ledger.num_unassigned
            return total

    def add(self, requests: list[Request]) -> None:
        with self._changed:
            self._ledger.add(requests)
            self._dispatch()

    def abort(self, ids: list[int]) -> None:
        with self._changed:
            for index, theirs in self._ledger.abort(ids).items():
                self._posts[index].replica.send(Work(abort=theirs))
            self._dispatch()

    def poll(self) -> list[Update]:
        """Wait for a step's updates. Raises EngineError once no more can come."""
        if (updates := self._updates.get()) is None:
            self._updates.put(None)
            raise EngineError(self.failure)
        return updates

    def control(self, command: EngineCommand) -> None:
        """Returns once the replicas have obeyed. Give one command at a time."""
        with self._changed:
            # One that is restarting will be told the state, but would miss any other command.
            needs_all = not isinstance(command, SetState)
            self._wait_until_settled(all if needs_all else any)
            if isinstance(command, SetState):
                self._state = command.state
            self._refusal, restarts = "", self._past.restarts
            self._tell_all(command)
            self._wait_until_settled(any)
            if needs_all and self._past.restarts > restarts:
                raise StartupError(f"Before it was done, {self._cause}. Try again.")
            if self._refusal:
                raise StartupError(self._refusal)

    def close(self) -> None:
        with self._closing:
            if not self._closed:
                self._finish()
                for post in self._posts:
                    post.replica.stop()
                for post in self._posts:
                    post.replica.join()
                self._hosts.close()
            self._closed = True

    def _finish(self) -> None:
        with self._changed:
            if self._config.kv_cache_dir and not self.failure:
                self._tell_all(Shutdown())
                self._changed.wait_for(lambda: self._all_answered, self._config.step_timeout)
            self._fail("The engine was closed.")

    def _on_news(self, replica: Replica, news: News) -> None:
        with self._changed:
            if self.failure:
                return
            post = self._posts[replica.index]
            match news:
                case Progress(updates, stats):
                    post.stats = stats
                    self._deliver(self._ledger.record(replica.index, updates))
                case Ready(capacity):
                    post.up, post.first, post.failed_starts = True, post.first or news, 0
                    self._ledger.replica_up(replica.index, capacity)
                    if self._state:  # it may have changed while the replica was starting
                        self._tell(post, SetState(self._state))
                case Done(refusal):
                    post.unanswered -= 1
                    self._refusal = self._refusal or refusal
                case Lost(cause):
                    self._replace(post, cause)
            self._dispatch()
            self._changed.notify_all()

    def _replace(self, post: _Post, cause: str) -> None:
        sentence, cause = cause.endswith("."), cause.removesuffix(".")
        post.failed_starts += not post.up
        self._past += post.stats.totals() + Stats(restarts=1)
        post.up, post.stats, post.unanswered, self._cause = False, Stats(), 0, cause
        self._deliver(self._ledger.replica_down(post.replica.index, cause))
        if not post.first or not self._state:
            self._fail(f"{cause}." if sentence else f"While the model loaded, {cause}.")
        elif post.failed_starts >= _RESTART_ATTEMPTS:
            self._fail(f"The workers could not be restarted: {cause}.")
        elif self._state.holds_weights and not self._state.model.weights.unchanged:
            self._fail(f"The workers cannot restart, since their weights' files changed ({cause}).")
        else:
            logger.warning("Restarting replica %d: %s.", post.replica.index, cause)
            post.replica = self._launch(post.replica.index)
            self._start(post)

    def _launch(self, index: int) -> Replica:
        return Replica(index, self._hosts, self._config.worker_timeout, self._on_news)

    def _start(self, post: _Post) -> None:
        assert self._state
        replica, measured = post.replica, post.first.footprint if post.first else None
        replica.start(Start(self._config, self._state, self._streaming, replica.index, measured))

    def _dispatch(self) -> None:
        for index, requests in self._ledger.assign().items():
            self._posts[index].replica.send(Work(add=requests))

    def _deliver(self, updates: list[Update]) -> None:
        if updates:
            self._updates.put(updates)

    def _tell_all(self, command: EngineCommand) -> None:
        for post in self._posts:
            if post.up:
                self._tell(post, command)

    def _tell(self, post: _Post, command: EngineCommand) -> None:
        post.unanswered += 1
        post.replica.send(command)

    @property
    def _all_answered(self) -> bool:
        return not any(post.unanswered for post in self._posts)

    def _wait_until_settled(self, enough: Callable[[Iterable[bool]], bool]) -> None:
        self._changed.wait_for(
            lambda: self.failure or (self._all_answered and enough(post.up for post in self._posts))
        )
        if self.failure:
            raise EngineError(self.failure)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._updates.put(None)
        self._changed.notify_all()


def _open_hosts(config: Config) -> Hosts:
    if config.distributed_executor_backend != "ray":
        return LocalHosts(config)
    from serve.cluster.ray_hosts import RayHosts

    return RayHosts(config)
