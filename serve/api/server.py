"""Runs the app on uvicorn until a signal or the engine's end, and then drains it."""

import asyncio
import gc
import logging
import signal
import socket
from contextlib import suppress
from types import FrameType

import uvicorn

from serve.api.app import AppOptions, create_app
from serve.api.status_log import StatusLog
from serve.errors import EngineError
from serve.service import Service

logger = logging.getLogger(__name__)

# Longer than clients and load balancers keep a connection, so that they never reuse a closing one.
_KEEP_ALIVE_SECONDS = 75
_LAST_WORDS_SECONDS = 2  # for the errors of requests that were cut off to reach their clients


def run_server(
    service: Service, options: AppOptions, listener: socket.socket, drain_seconds: float
) -> None:
    """Raises if the engine failed, so that a supervisor can start both again."""
    app, metrics = create_app(service, options)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _Server(config, service, StatusLog(service, metrics), drain_seconds)
    gc.freeze()  # a full collection over the imported modules would stall every stream
    server.run([listener])
    if server.failure:
        raise EngineError(server.failure)


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, service: Service, status: StatusLog, drain_seconds: float
    ) -> None:
        super().__init__(config)
        self.failure: str | None = None
        self._service, self._status, self._drain_seconds = service, status, drain_seconds
        self._stop, self._hurry = asyncio.Event(), asyncio.Event()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        event = self._hurry if self.should_exit and sig == signal.SIGINT else self._stop
        self.should_exit = True
        asyncio.get_running_loop().call_soon_threadsafe(event.set)

    async def main_loop(self) -> None:
        """Wakes once a second, for the Date header. uvicorn's own wakes ten times."""
        while not await self.on_tick(0) and not self._service.failure:
            self._status.write_if_due()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), 1)
        self.failure = self._service.failure

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if open_requests := len(self.server_state.tasks):
            logger.info(
                "Stopping. Open requests (%d) have %g s to finish; Ctrl-C ends them now.",
                open_requests,
                self._drain_seconds,
            )
        deadline = asyncio.create_task(self._cut_off_when_due())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _cut_off_when_due(self) -> None:
        """Closing the engine gives each client an error. Cancelling its task would give none."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._hurry.wait(), self._drain_seconds)
        await asyncio.to_thread(self._service.close)
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
