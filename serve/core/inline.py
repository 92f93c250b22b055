"""An engine with one worker, in the calling process and thread."""

import os

from serve.config import Config
from serve.core.commands import CheckAdapter, CheckUpdate, EngineCommand, EngineState, Shutdown
from serve.core.engine_core import EngineCore
from serve.engine.loop import Engine
from serve.engine.requests import Request, Update
from serve.errors import FORKED, EngineError, StartupError, describe_error
from serve.kernels.protocol import Kernels
from serve.kernels.selection import select_kernels
from serve.models.description import ModelDescription
from serve.models.mesh import Mesh
from serve.text.grammar import Grammars
from serve.workers.resources import thread_count
from serve.workers.worker import Worker


class InlineEngine:
    """An engine with a supervisor's interface and no process. It steps only when it is polled."""

    def __init__(
        self, config: Config, model: ModelDescription, kernels: Kernels | None = None
    ) -> None:
        worker = Worker(config, kernels or select_kernels(config, thread_count()), Mesh())
        self._core: EngineCore | None = EngineCore(config, EngineState(model), worker)
        self._grammars = Grammars(model)
        self._pid, self._ending = os.getpid(), "The engine is closed."

    @property
    def failure(self) -> str | None:
        """Why it can serve no more."""
        if os.getpid() != self._pid:
            return FORKED
        return None if self._core else self._ending

    @property
    def engine(self) -> Engine:
        return self._open_core().engine

    def add(self, requests: list[Request]) -> None:
        for request in requests:
            self.engine.add(
                request, self._grammars.constraint(request) if request.constrained else None
            )

    def abort(self, ids: list[int]) -> None:
        for id_ in ids:
            self.engine.abort(id_)

    def poll(self) -> list[Update]:
        try:
            return self.engine.step()
        except BaseException:  # Ctrl-C, above all: leave the engine fit for the next call
            self.engine.reset()
            raise

    def control(self, command: EngineCommand) -> None:
        self.engine.drain()  # nobody is waiting for what those steps made
        try:
            self._open_core().control(command)
        except StartupError:
            raise
        except BaseException as error:
            if not isinstance(command, CheckUpdate | CheckAdapter):
                self._core = None  # it is neither as it was nor as it should be
                self._ending = f"The engine has stopped: {describe_error(error)}"
            if not isinstance(error, Exception):
                raise
            if self._core:
                raise StartupError(describe_error(error)) from error
            raise EngineError(self._ending) from error

    def close(self) -> None:
        if not self.failure:
            self.control(Shutdown())
            self._core = None

    def _open_core(self) -> EngineCore:
        if self.failure or not self._core:
            raise EngineError(self.failure)
        return self._core
