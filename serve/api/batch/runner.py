"""Answers a batch's entries as the server would, enough at once to keep the engine full."""

import asyncio
import json
import logging
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing

from pydantic import ValidationError

from serve.api.batch.entries import CHAT_URL, COMPLETION_URL, EMBEDDING_URL, SCORE_URLS, Entry
from serve.api.delivery import WholeReply, whole_body
from serve.api.encoding import Json
from serve.api.errors import describe
from serve.api.jobs import ServedModel
from serve.api.openai.chat import ChatRequest
from serve.api.openai.completions import CompletionRequest
from serve.api.pooling.requests import EmbeddingRequest, RerankRequest, ScoreRequest
from serve.api.pooling.routes import prepare
from serve.errors import EngineError, RequestError
from serve.service import Service
from serve.tracker import Tracked

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1


async def run_batch(
    service: Service,
    model: ServedModel,
    entries: Iterator[Entry],
    record: Callable[[Entry, int, Json], None],
    at_once: int,
) -> None:
    """`record` gets each entry with its status and body, in the order in which they finish.

    SIGTERM cancels it as Ctrl-C does, so that the caller can close the service.
    """
    loop = asyncio.get_running_loop()
    _tick(loop)
    if task := asyncio.current_task():
        loop.add_signal_handler(signal.SIGTERM, task.cancel)

    async def work() -> None:
        for entry in entries:
            record(entry, *await _answer(service, model, entry))

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(at_once):
                workers.create_task(work())
    except ExceptionGroup as errors:  # a dead engine or a full disk, which all of them met
        raise errors.exceptions[0] from None


def _tick(loop: asyncio.AbstractEventLoop) -> None:
    """If a thread's write to wake the loop fails, asyncio says nothing and would sleep for good."""
    loop.call_later(_TICK_SECONDS, _tick, loop)


async def _answer(service: Service, model: ServedModel, entry: Entry) -> tuple[int, Json]:
    try:
        prompts, reply = await _prepare(model, entry)
        async with aclosing(service.tracker.stream(prompts)) as outputs:
            return 200, await whole_body(reply, outputs, lambda body: json.loads(b"".join(body)))
    except Exception as error:
        if service.failure:  # not this line's fault, so it gets no row
            raise EngineError(f"{service.failure} Run the command again to go on.") from None
        if not isinstance(error, RequestError | ValidationError | EngineError):
            logger.exception("Line %d failed.", entry.line)
        return describe(error)


async def _prepare(model: ServedModel, entry: Entry) -> tuple[Sequence[Tracked], WholeReply]:
    if entry.problem:
        raise RequestError(entry.problem)
    if entry.url == CHAT_URL:
        return await model.prepare(ChatRequest.model_validate(entry.body))
    if entry.url == COMPLETION_URL:
        return await model.prepare(CompletionRequest.model_validate(entry.body))
    if entry.url == EMBEDDING_URL:
        return await prepare(model, EmbeddingRequest.model_validate(entry.body))
    schema = ScoreRequest if entry.url in SCORE_URLS else RerankRequest
    return await prepare(model, schema.model_validate(entry.body))
