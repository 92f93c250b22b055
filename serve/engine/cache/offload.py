"""Moves blocks between the pool and the tiers below it. Only a side thread ever waits for one."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from serve.engine.cache.tiers import Tier
from serve.engine.steps import Step, StepResult

_READ_PATIENCE = 1.0  # seconds for the next block; after it, prefixes are computed instead
_MAX_BACKLOG = 2**30  # bytes waiting to be written; beyond it a slow disk costs misses, not memory


class Offload:
    """Moves evicted blocks to slower tiers, if there are any, and brings them back on a hit."""

    def __init__(self, tiers: Sequence[Tier] = ()) -> None:
        self._tiers = tiers
        self._thread = ThreadPoolExecutor(1, "lockstep-tiers")  # so tiers need no locks
        # For the next step:
        self._evictions: dict[int, bytes] = {}
        self._restores: dict[int, bytes] = {}
        self._in_flight: deque[list[bytes]] = deque()  # the keys that each step is reading out
        self._unwritten: dict[bytes, bytes] = {}
        self._reading: Future[dict[bytes, bytes]] | None = None
        self._last_read = 0.0
        self._fetched: dict[bytes, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        if self._reading and self._stalled(self._reading):
            return False  # the queue must not wait behind a slow disk
        return key in self._unwritten or any(key in tier for tier in self._tiers)

    def evict(self, key: bytes, block: int) -> None:
        if self._tiers and key not in self:
            self._evictions[block] = key

    def fetch(self, keys: list[bytes]) -> bool:
        """Whether they can be restored now. If not, ask again: any that was bad will be gone."""
        if not keys:
            return True
        if self._reading:
            if not self._reading.done():
                return False
            self._fetched |= self._reading.result()
        self._fetched = {key: self._fetched[key] for key in keys if key in self._fetched}
        missing = [key for key in keys if key not in self._fetched]
        self._last_read = time.monotonic()
        self._reading = self._thread.submit(self._read, missing) if missing else None
        return not missing

    def restore(self, key: bytes, block: int) -> None:
        self._restores[block] = self._fetched.pop(key)

    def wait_for_fetch(self, seconds: float) -> None:
        if self._reading:
            wait([self._reading], seconds)

    def attach(self, step: Step) -> None:
        """Let a step carry the moves that were decided while it was planned."""
        step.evictions.extend(self._evictions)
        step.restores.update(self._restores)
        self._in_flight.append(list(self._evictions.values()))
        self._evictions, self._restores = {}, {}

    def collect(self, result: StepResult) -> None:
        backlog = sum(map(len, self._unwritten.copy().values())) if result.evicted else 0
        for key, contents in zip(self._in_flight.popleft(), result.evicted, strict=True):
            if backlog < _MAX_BACKLOG:
                backlog += len(contents)
                self._unwritten[key] = contents
                self._thread.submit(self._write, key, contents)

    def forget_moves(self) -> None:
        """The steps that were to carry them have been broken off."""
        self._evictions, self._restores, self._in_flight = {}, {}, deque()

    def close(self) -> Sequence[Tier]:
        """Finish the writes, and hand the tiers to the calling thread."""
        self._thread.shutdown()
        return self._tiers

    def _stalled(self, reading: Future[dict[bytes, bytes]]) -> bool:
        return not reading.done() and time.monotonic() - self._last_read > _READ_PATIENCE

    def _read(self, keys: list[bytes]) -> dict[bytes, bytes]:
        found = {}
        stores: list[dict[bytes, bytes] | Tier] = [self._unwritten, *self._tiers]
        for key in reversed(keys):  # a prefix's head becomes the most recently used
            for store in stores:
                if (contents := store.get(key)) is not None:  # empty, if no layer keeps KV
                    found[key] = contents
                    break
            self._last_read = time.monotonic()
        return found

    def _write(self, key: bytes, contents: bytes) -> None:
        for tier in self._tiers:
            tier.put(key, contents)
        self._unwritten.pop(key, None)
