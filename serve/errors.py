"""Errors whose message is meant for the user, and is enough without a traceback."""


class StartupError(ValueError):
    """The options, the model or the machine do not allow the engine to start."""


class RequestError(ValueError):
    """A request was refused before it reached the engine."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class OverloadedError(RequestError):
    """A request was refused because a queue is full. It may be sent again later."""


class EngineError(RuntimeError):
    """An accepted request could not be finished."""
