"""Admission: checks a prompt and its parameters, so that the engine only sees what it can run."""

import itertools
import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any

from serve.config import Config
from serve.engine.requests import Capacity, Request
from serve.errors import RequestError
from serve.models.description import ModelDescription
from serve.sampling_params import SamplingParams, number, token_ids
from serve.text.chat_template import ChatTemplate
from serve.text.defaults import read_eos_token_ids, read_sampling_defaults
from serve.text.generation import Generation
from serve.text.grammar_compiler import Grammar, GrammarCompiler
from serve.text.tokenizer import Message, Tokenizer
from serve.text.turn import Turn

# Text, {"prompt": text} or {"prompt_token_ids": ids}. A mapping may add a "cache_salt".
Prompt = str | Mapping[str, Any]
_PROMPT_KEYS = frozenset({"prompt", "prompt_token_ids", "cache_salt"})


class Frontend:
    def __init__(
        self, config: Config, model: ModelDescription, tokenizer: Tokenizer, capacity: Capacity
    ) -> None:
        folder = Path(model.folder)
        self.tokenizer = tokenizer
        self.chat_template = ChatTemplate(tokenizer, config.chat_template)
        self.capacity = capacity
        self.max_length = model.max_length
        self.default_params = (
            read_sampling_defaults(folder)
            if config.generation_config == "auto"
            else SamplingParams()
        )
        self._spec = model.spec
        self._prefix_caching = config.enable_prefix_caching
        self._eos_token_ids = read_eos_token_ids(folder, model.spec.vocab_size)
        if tokenizer.eos_token_id is not None and tokenizer.eos_token_id < model.spec.vocab_size:
            self._eos_token_ids.add(tokenizer.eos_token_id)
        self._compiler = GrammarCompiler(model)
        self._sequence_ids = itertools.count()

    def chat_prompt(self, messages: Sequence[Message], **options: Any) -> dict[str, Any]:
        """The options are those of `ChatTemplate.render`."""
        text = self.chat_template.render(messages, **options)
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return {"prompt": text, "prompt_token_ids": ids}

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        request_id: str | None = None,
        must_fit: bool = False,
        priority: int = 0,
        turn: Turn | None = None,
    ) -> Generation:
        """An output ends where the context does, unless its max_tokens `must_fit`."""
        params = self.default_params if params is None else params
        if not isinstance(params, SamplingParams):
            raise RequestError(f"Expected SamplingParams, not {reprlib.repr(params)}.")
        priority = number("priority", priority, int, -(2**63), 2**63 - 1)
        text, tokens, salt = self._read_prompt(prompt)
        if len(tokens) > (kept := self._tokens_kept(params) or len(tokens)):
            text, tokens = None, tokens[-kept:]
        max_tokens = self._max_tokens(len(tokens), params, must_fit)
        self.check_vocabulary("prompt", tokens)
        self.check_vocabulary("stop_token_ids", params.stop_token_ids or ())
        self.check_vocabulary("logit_bias", params.logit_bias or ())
        added = self.tokenizer.added_ids
        tags = {tag: added[tag] for tag in (turn.tags if turn else ()) if tag in added}
        grammar = self._grammar(params, turn, tags)

        ids = [next(self._sequence_ids) for _ in range(params.n)]
        stop_ids = frozenset(params.stop_token_ids or ())
        long_rope = self._spec.rope.is_long(len(tokens), max_tokens)
        # With prefix caching off, a salt of its own still lets a prompt's samples share it.
        scope = "" if self._prefix_caching else ids[0]
        requests = [
            Request(
                id=id_,
                prompt=tokens,
                params=params,
                seed=_sample_seed(params.seed, index),
                max_tokens=max_tokens,
                stop_token_ids=stop_ids if params.ignore_eos else stop_ids | self._eos_token_ids,
                score_prompt=params.prompt_logprobs is not None and index == 0,
                long_rope=long_rope,
                cache_salt=ascii((long_rope, scope, salt)).encode(),
                priority=priority,
                grammar=grammar,
            )
            for index, id_ in enumerate(ids)
        ]
        special = self.tokenizer.special_ids if params.skip_special_tokens else frozenset()
        skipped = special.difference(tags.values()) if tags else special
        return Generation(request_id or str(ids[0]), text, requests, self.tokenizer, skipped)

    def close(self) -> None:
        """End the process that compiles grammars, if there is one."""
        self._compiler.close()

    def _read_prompt(self, prompt: Prompt) -> tuple[str | None, list[int], str]:
        parts = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(parts, Mapping) or not parts.keys() <= _PROMPT_KEYS:
            parts = {}
        text = parts.get("prompt")
        if parts.get("prompt_token_ids") is not None:
            tokens = token_ids("prompt", parts["prompt_token_ids"])
        elif isinstance(text, str):
            tokens = self.tokenizer.encode(text)
        else:
            raise RequestError(
                'A prompt is text, {"prompt": text} or {"prompt_token_ids": ids}, '
                f"not {reprlib.repr(prompt)}.",
                "prompt",
            )
        if not tokens:
            raise RequestError("The prompt is empty.", "prompt")
        return text, tokens, str(parts.get("cache_salt") or "")

    def _tokens_kept(self, params: SamplingParams) -> int | None:
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        output = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        return max(1, min(self.max_length, self.capacity.longest_sequence) - output)

    def _grammar(
        self, params: SamplingParams, turn: Turn | None, tags: Mapping[str, int]
    ) -> str | None:
        answer = Grammar.of(params.structured_outputs) if params.structured_outputs else None
        grammar = turn.grammar(answer, tags) if turn else answer
        if grammar is None:
            return None
        for name in ("ignore_eos", "min_tokens"):
            if getattr(params, name):
                raise RequestError(
                    f"{name} cannot be used with a schema or grammar, which decides where the "
                    "output ends.",
                    name,
                )
        if not (self._eos_token_ids or params.stop_token_ids):
            raise RequestError(
                "This model has no end token with which to finish a grammar. Set stop_token_ids.",
                "stop_token_ids",
            )
        return self._compiler.compile(grammar)

    def _max_tokens(self, prompt_length: int, params: SamplingParams, must_fit: bool) -> int:
        room = self.max_length - prompt_length
        least = max(params.min_tokens, int(params.max_tokens != 0))
        if must_fit:
            least = params.max_tokens or least
        if room < 0:
            raise RequestError(
                f"The prompt has {prompt_length:,} tokens but the context holds "
                f"{self.max_length:,}. Shorten it or set truncate_prompt_tokens.",
                "prompt",
            )
        if room < least:
            raise RequestError(
                f"The request needs {prompt_length + least:,} tokens ({prompt_length:,} of them "
                f"its prompt) but the context holds {self.max_length:,}. Shorten the prompt or "
                "ask for fewer tokens.",
                "max_tokens",
            )
        if params.max_tokens is None:
            max_tokens = min(room, max(least, self.capacity.longest_sequence - prompt_length))
        else:
            max_tokens = min(room, params.max_tokens)
        if prompt_length + max_tokens > self.capacity.longest_sequence:
            raise RequestError(
                f"The request needs {prompt_length + max_tokens:,} tokens ({prompt_length:,} of "
                f"them its prompt) but the KV cache holds {self.capacity.tokens:,}. Shorten it, "
                "or raise kv_cache_memory_bytes.",
                "prompt",
            )
        return max_tokens

    def check_vocabulary(self, name: str, tokens: Iterable[int]) -> None:
        size = self._spec.vocab_size
        for token in tokens:
            if not 0 <= token < size:
                raise RequestError(
                    f"{name} has the token id {token}, but ids run from 0 to {size - 1:,}.", name
                )


def _sample_seed(seed: int | None, index: int) -> int:
    """Hashed, so that the second sample of seed 7 is not the first of seed 8."""
    if seed is None:
        return int.from_bytes(os.urandom(8))
    return int.from_bytes(blake2b(f"{seed} {index}".encode(), digest_size=8).digest())
