"""Outputs in OpenAI's shapes. A whole reply is built as one chunk that covers everything."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict
from itertools import chain
from typing import Any, Protocol

from serve.api.openai.schemas import GenerationRequest
from serve.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from serve.sampling_params import SamplingParams
from serve.text.tokenizer import Tokenizer

Json = dict[str, Any]
Outputs = AsyncIterator[tuple[int, RequestOutput]]  # with the index of their prompt


class ChoiceWriter(Protocol):
    def write(self, news: CompletionOutput) -> Json | None:
        """The fields for what a choice has gained, unless the client would learn nothing."""


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, model: str, request: GenerationRequest, params: SamplingParams, tokenizer: Tokenizer
    ) -> None:
        self.id = f"{self.id_prefix}-{request.request_id or uuid.uuid4().hex}"
        self.request, self.params, self.tokenizer = request, params, tokenizer
        # Whether a token is news even while it has added no text.
        self.shows_tokens = request.return_token_ids or params.logprobs is not None
        self._head: Json = {"id": self.id, "created": int(time.time()), "model": model}
        self._latest: dict[int, RequestOutput] = {}
        self._writers: dict[int, ChoiceWriter | None] = {}  # None once the choice has ended
        self._completion_tokens = 0

    async def whole(self, outputs: Outputs) -> Json:
        self._latest = {index: output async for index, output in outputs}
        choices = [choice for index in sorted(self._latest) for choice in self._choices(index)]
        body = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        return self._head | body | self._opening(self._latest[0])

    async def chunks(self, outputs: Outputs, include_usage: bool) -> AsyncIterator[Json]:
        """Each of the outputs has only what is new."""
        head = self._head | {"object": self.chunk_object}
        if include_usage:
            head["usage"] = None
        running_usage = include_usage and self.request.stream_options.continuous_usage_stats
        opened = False
        async for index, output in outputs:
            self._latest[index] = output
            roll_call = self._roll_call() if output.outputs and not opened else []
            for choice in chain(roll_call, self._choices(index)):
                chunk = head | {"choices": [choice]}
                if not opened:
                    chunk, opened = chunk | self._opening(output), True
                if running_usage:
                    chunk["usage"] = self._usage()
                yield chunk
        if include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def prompt_fields(self, output: RequestOutput) -> Json:
        """What the request has asked to be told of its prompt."""
        fields: Json = {}
        if self.request.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self.request.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [
                entry and {str(token): asdict(logprob) for token, logprob in entry.items()}
                for entry in output.prompt_logprobs or ()
            ]
        return fields

    def token_name(self, token: int, text: str) -> str:
        return f"token_id:{token}" if self.request.return_tokens_as_token_ids else text

    @abstractmethod
    def _writer(self, output: RequestOutput) -> ChoiceWriter: ...

    def _opening(self, output: RequestOutput) -> Json:
        """More fields for the body, or for the first chunk."""
        return {}

    def _roll_call(self) -> list[Json]:
        """Choices to stream before any has news."""
        return []

    def _choices(self, prompt_index: int) -> Iterator[Json]:
        output = self._latest[prompt_index]
        for news in output.outputs:
            if not (news.token_ids or news.finish_reason):
                continue
            index = prompt_index * self.params.n + news.index
            if index not in self._writers:
                self._writers[index] = self._writer(output)
            if (writer := self._writers[index]) is None:
                continue
            if news.finish_reason:
                self._writers[index] = None
            self._completion_tokens += len(news.token_ids)
            if fields := writer.write(news):
                yield self._common_fields(index, news) | fields

    def _common_fields(self, index: int, news: CompletionOutput) -> Json:
        fields: Json = {
            "index": index,
            "logprobs": None,
            "finish_reason": news.finish_reason,
            "stop_reason": news.stop_reason,
        }
        if self.request.return_token_ids:
            fields["token_ids"] = news.token_ids
        if any(version != "default" for version, _ in news.weight_versions):
            fields["weight_versions"] = news.weight_versions
        return fields

    def _usage(self) -> Json:
        outputs = self._latest.values()
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(o.num_cached_tokens for o in outputs)},
        }


def ranked(entry: Logprobs) -> list[tuple[int, Logprob]]:
    return sorted(entry.items(), key=lambda item: item[1].rank)
