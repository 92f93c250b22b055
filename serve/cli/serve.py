"""Serve a model over the OpenAI API."""

import argparse
import errno
import logging
import os
import socket
from contextlib import closing

from serve.cli.engine_flags import add_engine_flags, engine_config
from serve.errors import EngineError, StartupError
from serve.service import Service

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 picks one")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    config = engine_config(arguments)
    # The port is claimed first: a clash shows at once, and early clients wait for the model.
    with _listen(arguments.host, arguments.port) as listener, closing(Service(config)) as service:
        from serve.api.app import create_app
        from serve.api.server import run_server

        app = create_app(service, config.model)
        host, port = listener.getsockname()[:2]
        logger.info(
            "Serving %s at http://%s:%d/v1 (context: %s tokens, KV cache: %s tokens)",
            config.model,
            f"[{host}]" if ":" in host else host,
            port,
            f"{service.frontend.max_length:,}",
            f"{service.frontend.capacity.tokens:,}",
        )
        run_server(app, service, listener)
        if service.failure:
            raise EngineError(service.failure)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not 0 <= port <= 65535:
        raise StartupError(f"--port must be from 0 to 65535, not {port}.")
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} on {host} is already in use. Choose another with --port."
            ) from None
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise StartupError(f"Cannot listen on {host}:{port}: {reason}.") from None
    # Connections inherit this. Without it, each small event would wait for the last one's ack.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
