"""What every request passes before it is routed: a log line, the API key and the body's limits.

These are plain ASGI. Starlette's `BaseHTTPMiddleware` would cost a task switch for each token,
and would hide a client's hang-up from the route.
"""

import hmac
import logging
import re
import time
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve.api.errors import error_response
from serve.api.nesting import check_nesting
from serve.errors import RequestError

logger = logging.getLogger(__name__)

_PLAIN_ID = re.compile(r"[A-Za-z0-9_.:=/+-]{1,128}")
_HUNG_UP = 499  # nginx's status for it


@dataclass(frozen=True, slots=True)
class RequestLog:
    """Gives each request an id, and logs its end. Bodies and query strings are never logged."""

    app: ASGIApp
    quiet_paths: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = Headers(scope=scope).get("x-request-id", "")
        request_id = offered if _PLAIN_ID.fullmatch(offered) else uuid.uuid4().hex
        start, status, complete = time.monotonic(), 0, False

        async def send_with_id(message: Message) -> None:
            nonlocal status, complete
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            elif not message.get("more_body"):
                complete = True
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        finally:
            if scope["path"] not in self.quiet_paths:
                logger.info(
                    "%s %s %d in %.2f s, id %s",
                    scope["method"],
                    quote(scope["path"][:200]),
                    status if complete else _HUNG_UP,
                    time.monotonic() - start,
                    request_id,
                )


@dataclass(frozen=True, slots=True)
class RequireKey:
    """Refuses every path but the open ones, so a new route is closed without being listed."""

    app: ASGIApp
    keys: Sequence[str]
    open_paths: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self.open_paths or self._has_key(Headers(scope=scope)):
            await self.app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            refusal = HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            await error_response(refusal)(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = token.strip().encode()
        return scheme.lower() == "bearer" and any(
            hmac.compare_digest(offered, key.encode()) for key in self.keys
        )


@dataclass(frozen=True, slots=True)
class LimitBody:
    """Reads the body ahead of the route, and refuses one that is too large or too deep."""

    app: ASGIApp
    max_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            unread = [await self._read(Request(scope, receive))]
            check_nesting(unread[0])
        except ClientDisconnect:
            return
        except (HTTPException, RequestError) as error:
            await error_response(error)(scope, receive, send)
            return

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        await self.app(scope, replay, send)

    async def _read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            self._check_size(len(body))
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise HTTPException(
                413,
                f"The body has at least {size:,} bytes but the limit is {self.max_bytes:,}. "
                "Send less, or raise the server's --max-request-bytes.",
            )
