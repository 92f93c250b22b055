"""A bound on the queue, so that overload gets a quick answer and does not fill the memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import nullcontext

from fastapi import Depends, HTTPException, Request, params

from serve.errors import RequestError

LARGE_BODY_BYTES = 256 * 1024


class Admission:
    """Counts the sequences of all open requests. It is used on the event loop alone."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0
        self.rejections = 0
        self._large_turn = asyncio.Lock()

    def dependencies(self) -> list[params.Depends]:
        """For the routes that tokenize or generate."""
        return [Depends(self._hold_places), Depends(self._take_turn, scope="function")]

    async def _hold_places(self, request: Request) -> AsyncIterator[None]:
        """From before any tokenizing until the reply is sent."""
        wanted = await _count_sequences(request)
        if wanted > self.limit:
            raise RequestError(
                f"The request asks for {wanted:,} sequences (prompts times n) but the server "
                f"holds {self.limit:,}. Split it, or raise the server's --max-num-queued-reqs."
            )
        if self.taken + wanted > self.limit:
            self.rejections += 1
            raise HTTPException(
                429,
                f"The server is full: {self.taken:,} of its {self.limit:,} places are taken and "
                f"the request needs {wanted:,}. Try again shortly.",
                {"Retry-After": "1"},
            )
        self.taken += wanted
        try:
            yield
        finally:
            self.taken -= wanted

    async def _take_turn(self, request: Request) -> AsyncIterator[None]:
        """Until the route's function, which does the tokenizing, returns.

        That takes over 100 bytes of memory for each byte of text, so large bodies go one by one.
        """
        large = len(await request.body()) > LARGE_BODY_BYTES
        async with self._large_turn if large else nullcontext():
            yield


async def _count_sequences(request: Request) -> int:
    """A `ThreadedBodyRoute` has parsed the body already, and a `JobRequest` knows its size."""
    return getattr(await request.json(), "num_sequences", 1) if request.method == "POST" else 0
