"""Runs the app on uvicorn."""

import socket

import uvicorn
from fastapi import FastAPI

from serve.service import Service


class _Server(uvicorn.Server):
    """Stops when the engine does, so that a supervisor can start both again."""

    def __init__(self, app: FastAPI, service: Service) -> None:
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off"))
        self._service = service

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.failure is not None


def run_server(app: FastAPI, service: Service, listener: socket.socket) -> None:
    _Server(app, service).run([listener])
