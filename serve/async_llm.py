"""`AsyncLLM`: requests that stream and can be cancelled, with the engine in another process."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, Self

from serve.config import Config
from serve.outputs import RequestOutput
from serve.sampling_params import SamplingParams
from serve.service import Service
from serve.text.frontend import Prompt
from serve.text.tokenizer import Message


class AsyncLLM:
    """Takes the same arguments as `LLM`. Creating one blocks until the model is loaded."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._service = Service(Config.from_options(model, options))
        weakref.finalize(self, self._service.close)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the whole output so far, each time that it has grown.

        Cancelling the task or closing the generator aborts the request.
        """
        prepare = self._service.frontend.prepare
        generation = await asyncio.to_thread(prepare, prompt, sampling_params, request_id)
        async with aclosing(self._service.stream([generation])) as outputs:
            async for _, output in outputs:
                yield output

    async def chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **template_options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Like `generate`, for a conversation."""
        prompt = await asyncio.to_thread(
            self._service.frontend.chat_prompt, messages, **template_options
        )
        async with aclosing(self.generate(prompt, sampling_params, request_id)) as outputs:
            async for output in outputs:
                yield output

    async def abort(self, request_id: str) -> None:
        """End a request early. Its last output has the finish reason "abort"."""
        self._service.abort(request_id)

    def get_default_sampling_params(self) -> SamplingParams:
        return self._service.frontend.default_params

    def close(self) -> None:
        """End the engine's process. Open requests raise EngineError."""
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
