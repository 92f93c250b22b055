"""Typed messages between two processes. Nothing is pickled, so a message cannot run code."""

import threading
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import msgspec

Message = TypeVar("Message")


class Channel:
    """Any thread may send, and one receives. Both raise EOFError once the other side is gone."""

    def __init__(self, descriptor: int) -> None:
        self._connection: Connection[Any, Any] = Connection(descriptor)
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        data = msgspec.msgpack.encode(message)
        try:
            with self._sending:
                self._connection.send_bytes(data)
        except OSError:
            raise EOFError from None

    def receive(self, kind: type[Message]) -> Message:
        try:
            data = self._connection.recv_bytes()
        except OSError:
            raise EOFError from None
        return msgspec.msgpack.decode(data, type=kind)

    def close(self) -> None:
        with self._sending:
            self._connection.close()
