"""The engine in a process of its own, so that HTTP and tokenizing never hold up a step."""

import gc
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from serve.config import Config
from serve.engine.loop import Engine
from serve.engine.requests import Capacity, Request, Update
from serve.errors import StartupError
from serve.models.description import ModelDescription
from serve.text.grammar import Grammars
from serve.workers.channel import Channel


@dataclass(frozen=True, slots=True)
class _Start:
    config: Config
    model: ModelDescription


@dataclass(frozen=True, slots=True)
class _Started:
    capacity: Capacity | None
    error: str = ""


@dataclass(frozen=True, slots=True)
class _Command:
    add: list[Request] = field(default_factory=list)
    abort: list[int] = field(default_factory=list)


class EngineProcess:
    """The parent's side. Create it early: the child imports PyTorch while the parent does."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # A fresh interpreter, not multiprocessing, so that scripts need no __main__ guard.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        self._channel = Channel(ours.detach())

    def load(self, config: Config, model: ModelDescription) -> None:
        with suppress(EOFError):  # reported by `wait_until_ready`
            self._channel.send(_Start(config, model))

    def wait_until_ready(self) -> Capacity:
        try:
            started = self._channel.receive(_Started)
        except EOFError:
            raise StartupError(f"While the model was loading, {self.cause_of_death()}.") from None
        if started.capacity is None:
            raise StartupError(started.error)
        return started.capacity

    def add(self, requests: list[Request]) -> None:
        with suppress(EOFError):  # reported by the end of `updates`
            self._channel.send(_Command(add=requests))

    def abort(self, request_ids: list[int]) -> None:
        with suppress(EOFError):
            self._channel.send(_Command(abort=request_ids))

    def updates(self) -> Iterator[list[Update]]:
        """Each step's updates, until the process ends."""
        with suppress(EOFError):
            while True:
                yield self._channel.receive(list[Update])
        self._channel.close()

    def cause_of_death(self) -> str:
        code = self._child.wait()
        if code == -9:
            return "the engine process was killed, perhaps for lack of memory"
        return f"the engine process ended with code {code}"

    def close(self) -> None:
        self._child.kill()
        self._child.wait()


def _listen(channel: Channel, inbox: "queue.SimpleQueue[object]") -> None:
    """Ends the process when the parent goes, whatever the main thread is busy with."""
    try:
        inbox.put(channel.receive(_Start))
        while True:
            inbox.put(channel.receive(_Command))
    except EOFError:
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def _serve(
    engine: Engine, grammars: Grammars, inbox: "queue.SimpleQueue[object]", channel: Channel
) -> None:
    while True:
        while not engine.busy or not inbox.empty():
            command = inbox.get()
            assert isinstance(command, _Command)
            for request in command.add:
                engine.add(request, grammars.constraint(request) if request.grammar else None)
            for request_id in command.abort:
                engine.abort(request_id)
        if updates := engine.step():
            channel.send(updates)


def _main(channel: Channel) -> None:
    inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    from serve.workers.startup import start_engine

    start = inbox.get()
    assert isinstance(start, _Start)
    try:
        engine = start_engine(start.config, start.model)
    except StartupError as error:
        channel.send(_Started(None, str(error)))
        return
    gc.freeze()  # a full collection over PyTorch's objects would stall a step
    channel.send(_Started(engine.executor.capacity))
    _serve(engine, Grammars(start.model), inbox, channel)


if __name__ == "__main__":
    with suppress(EOFError):
        _main(Channel(int(sys.argv[1])))
