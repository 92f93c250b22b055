"""Sends a reply, whole or as server-sent events, for only as long as the client is there."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import anyio
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from serve.api.errors import describe, error_response
from serve.api.openai.replies import Json, Reply
from serve.api.openai.schemas import GenerationRequest
from serve.errors import EngineError
from serve.outputs import RequestOutput

# Escaped to ASCII: some clients split a stream at every Unicode line break.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Delivery(Response):
    def __init__(
        self,
        request: GenerationRequest,
        reply: Reply,
        outputs: AsyncGenerator[tuple[int, RequestOutput], None],
    ) -> None:
        super().__init__()
        self._request, self._reply, self._outputs = request, reply, outputs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_for_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        # Closing the outputs is what aborts the request and frees its blocks.
        async with aclosing(self._outputs), anyio.create_task_group() as tasks:
            tasks.start_soon(watch_for_hang_up)
            if self._request.stream:
                await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)
            tasks.cancel_scope.cancel()

    async def _whole(self) -> Response:
        try:
            return JSONResponse(await self._reply.whole(self._outputs))
        except EngineError as error:
            return error_response(error)

    async def _stream(self, send: Send) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        response = StreamingResponse(
            self._events(), headers=headers, media_type="text/event-stream"
        )
        await response.stream_response(send)

    async def _events(self) -> AsyncIterator[str]:
        include_usage = self._request.stream_options.include_usage
        try:
            async for chunk in self._reply.chunks(self._outputs, include_usage):
                yield _event(chunk)
        except EngineError as error:
            yield _event(describe(error)[1])
        yield "data: [DONE]\n\n"


def _event(data: Json) -> str:
    return f"data: {_encode(data)}\n\n"
