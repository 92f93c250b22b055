"""Outputs in OpenAI's shapes. A whole reply is built as one chunk that covers everything."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from serve.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from serve.sampling_params import SamplingParams

Json = dict[str, Any]
Outputs = AsyncIterator[tuple[int, RequestOutput]]  # with the index of their prompt


@dataclass(slots=True)
class Sent:
    """How much of one choice the client has."""

    characters: int = 0
    tokens: int = 0
    token_characters: int = 0  # the length of those tokens' own texts
    opened: bool = False
    closed: bool = False


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, params: SamplingParams) -> None:
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._params = params
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._latest: dict[int, RequestOutput] = {}
        self._sent: dict[int, Sent] = {}

    async def whole(self, outputs: Outputs) -> Json:
        self._latest = {index: output async for index, output in outputs}
        choices = [c for index in sorted(self._latest) for c in self._news(index, streaming=False)]
        return self._head | {
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    async def chunks(self, outputs: Outputs, include_usage: bool) -> AsyncIterator[Json]:
        head: Json = self._head | {"object": self.chunk_object}
        if include_usage:
            head["usage"] = None
        async for index, output in outputs:
            self._latest[index] = output
            for choice in self._news(index, streaming=True):
                yield head | {"choices": [choice]}
        if include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    @abstractmethod
    def _text(self, text: str, sent: Sent, streaming: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: list[int], entries: list[Logprobs], sent: Sent) -> Json: ...

    def _news(self, prompt_index: int, streaming: bool) -> Iterator[Json]:
        """What each of a prompt's choices has that the client has not."""
        output = self._latest[prompt_index]
        for choice in output.outputs:
            index = prompt_index * self._params.n + choice.index
            sent = self._sent.setdefault(index, Sent())
            if sent.closed or not (choice.finish_reason or len(choice.text) > sent.characters):
                continue
            news = {"index": index, **self._advance(choice, sent, streaming)}
            if output.prompt_logprobs and not sent.opened:
                news["prompt_logprobs"] = [
                    entry and {token: asdict(logprob) for token, logprob in entry.items()}
                    for entry in output.prompt_logprobs
                ]
            sent.opened, sent.closed = True, bool(choice.finish_reason)
            yield news

    def _advance(self, choice: CompletionOutput, sent: Sent, streaming: bool) -> Json:
        news = self._text(choice.text[sent.characters :], sent, streaming)
        tokens, entries = choice.token_ids[sent.tokens :], choice.logprobs
        logprobs = None if entries is None else self._logprobs(tokens, entries[sent.tokens :], sent)
        sent.characters, sent.tokens = len(choice.text), len(choice.token_ids)
        reasons = {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
        return news | {"logprobs": logprobs} | reasons

    def _usage(self) -> Json:
        outputs = self._latest.values()
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        completion = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(o.num_cached_tokens for o in outputs)},
        }


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _text(self, text: str, sent: Sent, streaming: bool) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: list[int], entries: list[Logprobs], sent: Sent) -> Json:
        chosen = [entry[token] for token, entry in zip(tokens, entries, strict=True)]
        offsets = []
        for logprob in chosen:
            offsets.append(sent.token_characters)
            sent.token_characters += len(logprob.decoded_token)
        return {
            "tokens": [logprob.decoded_token for logprob in chosen],
            "token_logprobs": [logprob.logprob for logprob in chosen],
            "top_logprobs": [  # of tokens that read alike, the likeliest is written last
                {each.decoded_token: each.logprob for each in reversed(_ranked(entry))}
                for entry in entries
            ],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _text(self, text: str, sent: Sent, streaming: bool) -> Json:
        role = {} if sent.opened else {"role": "assistant"}
        return {"delta" if streaming else "message": role | {"content": text}}

    def _logprobs(self, tokens: list[int], entries: list[Logprobs], sent: Sent) -> Json:
        content = [
            _chat_token(entry[token])
            | {"top_logprobs": list(map(_chat_token, _ranked(entry)[: self._params.logprobs]))}
            for token, entry in zip(tokens, entries, strict=True)
        ]
        return {"content": content}


def _ranked(entry: Logprobs) -> list[Logprob]:
    return sorted(entry.values(), key=lambda logprob: logprob.rank)


def _chat_token(logprob: Logprob) -> Json:
    text = logprob.decoded_token
    return {"token": text, "logprob": logprob.logprob, "bytes": list(text.encode())}
