"""The loop of a replica's first rank: take in work, step the engine, report."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NoReturn

from serve.cluster.lifeline import Lifeline
from serve.cluster.messages import Done, Progress, Work
from serve.core.commands import EngineCommand
from serve.core.engine_core import EngineCore
from serve.engine.requests import Constraint, Request, Update
from serve.errors import StartupError
from serve.text.grammar import Grammars


@dataclass(frozen=True, slots=True)
class _Compiled:
    request: Request
    constraint: Constraint | None
    error: str = ""


class Leader:
    def __init__(self, core: EngineCore, grammars: Grammars, lifeline: Lifeline) -> None:
        self._core, self._engine, self._grammars = core, core.engine, grammars
        self._supervisor, self._inbox = lifeline.supervisor, lifeline.inbox
        self._watched = lifeline.watched
        self._compilers = ThreadPoolExecutor(2, "lockstep-grammars")
        self._compiling: set[int] = set()

    def run(self) -> NoReturn:
        while True:
            while not self._engine.busy or not self._inbox.empty():
                self._take(self._inbox.get())
                self._report([])
            with self._watched():
                updates = self._engine.step()
            self._report(updates)

    def _take(self, message: Work | _Compiled | EngineCommand) -> None:
        match message:
            case Work(add, abort):
                for request in add:
                    self._add(request)
                for request_id in abort:
                    self._compiling.discard(request_id)
                    self._engine.abort(request_id)
            case _Compiled(request, constraint, error):
                if request.id not in self._compiling:
                    return
                self._compiling.remove(request.id)
                if constraint:
                    self._engine.add(request, constraint)
                else:
                    self._report([Update(request.id, [], "error", 0, error=error)])
            case _:
                self._control(message)

    def _add(self, request: Request) -> None:
        if request.grammar:
            self._compiling.add(request.id)
            self._compilers.submit(self._compile, request)
        else:
            self._engine.add(request)

    def _compile(self, request: Request) -> None:
        try:
            self._inbox.put(_Compiled(request, self._grammars.constraint(request)))
        except Exception as error:  # whatever the cause, it is this request's alone
            self._inbox.put(_Compiled(request, None, f"The grammar did not compile: {error}"))

    def _control(self, command: EngineCommand) -> None:
        refusal = ""
        with self._watched():
            self._report(self._engine.drain())
            try:
                self._core.control(command)
            except StartupError as error:
                refusal = str(error)
        self._report([])
        self._supervisor.send(Done(refusal))

    def _report(self, updates: list[Update]) -> None:
        self._supervisor.send(Progress(updates, self._engine.stats))
