"""A supervised engine and its open requests, as `AsyncLLM` and the HTTP server both use them."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, Protocol, get_args

from serve.config import Config
from serve.engine.requests import Request, Update
from serve.engine.stats import Stats
from serve.errors import EngineError, RequestError
from serve.models.description import describe_model
from serve.outputs import FinishReason, RequestOutput
from serve.rollouts import Rollouts
from serve.text.frontend import Frontend
from serve.text.generation import Generation
from serve.text.tokenizer import Tokenizer

PauseMode = Literal["abort", "retract", "in_place"]


class Observer(Protocol):
    """Follows each sequence. Calls come from any thread, one at a time, and must be quick."""

    def submitted(self, request: Request) -> None: ...

    def advanced(self, update: Update) -> None: ...

    def finished(self, sequence_id: int, reason: FinishReason) -> None:
        """Called exactly once for each sequence that was submitted."""


class _Reader:
    """Who is waiting for some generations. A slow one skips outputs and never queues them."""

    def __init__(self) -> None:
        self.changed: dict[Generation, None] = {}
        self.error = ""
        self.woken = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def notify(self, generation: Generation) -> None:
        if not self.changed:
            with suppress(RuntimeError):  # its loop has closed
                self._loop.call_soon_threadsafe(self.woken.set)
        self.changed[generation] = None


class Service:
    def __init__(self, config: Config, streaming: bool = True) -> None:
        """If nobody is `streaming`, steps are sized for throughput alone."""
        from serve.cluster.supervisor import Supervisor  # it needs msgspec

        self._engine = Supervisor(config, streaming)
        try:
            model = describe_model(config)
            self._engine.load(model)
            tokenizer = Tokenizer(Path(model.folder))
            self.frontend = Frontend(config, model, tokenizer, self._engine.wait_until_ready())
        except BaseException:
            self._engine.close()
            raise
        self.rollouts = Rollouts(config, model, self._engine.control)
        self.observers: list[Observer] = []
        self._open: dict[int, tuple[Generation, _Reader]] = {}  # by sequence id
        self._names: dict[str, Generation] = {}
        self._lock = threading.Lock()  # over the three above, and the generations
        threading.Thread(target=self._receive, name="lockstep-updates", daemon=True).start()

    @property
    def failure(self) -> str | None:
        """Why it can serve no more."""
        return self._engine.failure

    @property
    def trouble(self) -> str | None:
        """Why it cannot serve just now."""
        return self._engine.trouble

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    async def stream(
        self, generations: Sequence[Generation]
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Run the generations together. Yield an index and its output whenever one is due."""
        reader = _Reader()
        unfinished = {generation: index for index, generation in enumerate(generations)}
        self._start(generations, reader)
        try:
            while unfinished:
                await reader.woken.wait()
                for generation, output in self._collect(reader):
                    yield unfinished[generation], output
                    if output.finished:
                        del unfinished[generation]
        finally:
            self._forget(generations)

    def abort(self, request_id: str) -> None:
        with self._lock:
            generation = self._names.get(request_id)
            if generation is None or not (running := generation.unfinished):
                return
            generation.abort()
            self._report_finished(running, "abort")
            self._open[running[0]][1].notify(generation)
        self._engine.abort(running)

    def abort_all(self) -> None:
        with self._lock:
            names = list(self._names)
        for name in names:
            self.abort(name)

    def pause(self, mode: PauseMode) -> None:
        """Blocks until no step is running."""
        if mode not in get_args(PauseMode):
            raise RequestError(f"mode is one of {', '.join(get_args(PauseMode))}.", "mode")
        self.rollouts.pause(retract=mode == "retract")
        if mode == "abort":
            self.abort_all()

    def close(self) -> None:
        self._engine.close()
        self.frontend.close()
        self.rollouts.close()

    def _start(self, generations: Sequence[Generation], reader: _Reader) -> None:
        with self._lock:
            if self.failure:
                raise EngineError(self.failure)
            for generation in generations:
                if generation.request_id in self._names:
                    raise RequestError(f"The request id {generation.request_id!r} is in use.")
            for generation in generations:
                self._names[generation.request_id] = generation
                for request in generation.requests:
                    self._open[request.id] = generation, reader
                    for observer in self.observers:
                        observer.submitted(request)
            self._engine.add([request for each in generations for request in each.requests])

    def _collect(self, reader: _Reader) -> list[tuple[Generation, RequestOutput]]:
        with self._lock:
            changed, reader.changed = reader.changed, {}
            reader.woken.clear()
            if reader.error:
                raise EngineError(reader.error)
            return [(generation, generation.output()) for generation in changed]

    def _forget(self, generations: Sequence[Generation]) -> None:
        with self._lock:
            running = [id_ for generation in generations for id_ in generation.unfinished]
            self._report_finished(running, "error" if self.failure else "abort")
            for generation in generations:
                del self._names[generation.request_id]
                for request in generation.requests:
                    del self._open[request.id]
        if running:
            self._engine.abort(running)

    def _report_finished(self, sequence_ids: list[int], reason: FinishReason) -> None:
        for observer in self.observers:
            for sequence_id in sequence_ids:
                observer.finished(sequence_id, reason)

    def _receive(self) -> None:
        try:
            with suppress(EngineError):
                while True:
                    updates = self._engine.poll()
                    with self._lock:
                        stopped = [update.id for update in updates if self._apply(update)]
                    if stopped:
                        self._engine.abort(stopped)
        finally:
            self._engine.close()
            with self._lock:
                for generation, reader in self._open.values():
                    if generation.unfinished:
                        reader.error = self.failure or ""
                        reader.notify(generation)

    def _apply(self, update: Update) -> bool:
        """Return whether a stop string has ended the sequence."""
        generation, reader = self._open.get(update.id, (None, None))
        if not (generation and reader and update.id in generation.unfinished):
            return False
        stopped = generation.apply(update)
        for observer in self.observers:
            observer.advanced(update)
        if stopped or update.finish_reason:
            self._report_finished([update.id], update.finish_reason or "stop")
        reader.error = reader.error or update.error
        if reader.error or generation.output_kind != "final" or not generation.unfinished:
            reader.notify(generation)
        return stopped
