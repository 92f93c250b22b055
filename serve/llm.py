"""`LLM`: a list of prompts in, a list of outputs out, with the engine in the calling thread."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tqdm.auto import tqdm

from serve.config import Config
from serve.engine.loop import Engine
from serve.errors import EngineError, RequestError
from serve.models.description import describe_model
from serve.outputs import RequestOutput
from serve.sampling_params import SamplingParams
from serve.text.frontend import Frontend, Prompt
from serve.text.generation import Generation
from serve.text.grammar import Grammars
from serve.text.tokenizer import Message, Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model from a hub id or a folder. docs/options.md lists the options."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = Config.from_options(model, options)
        description = describe_model(config)
        tokenizer = Tokenizer(Path(description.folder))
        from serve.workers.startup import start_engine  # PyTorch takes seconds to import

        engine = start_engine(config, description)
        self._engine: Engine | None = engine
        self._frontend = Frontend(config, description, tokenizer, engine.executor.capacity)
        self._grammars = Grammars(description)
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any prompt is refused, none is run."""
        listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        generations = []
        for index, params in enumerate(_one_each(sampling_params, len(listed))):
            try:
                generations.append(self._frontend.prepare(listed[index], params))
            except RequestError as error:
                place = f"Prompt {index}: " if len(listed) > 1 else ""
                raise RequestError(f"{place}{error}", error.param) from None
        with self._lock:
            if self._engine is None:
                raise EngineError("This LLM is closed.")
            try:
                _run(self._engine, self._grammars, generations, use_tqdm)
            except BaseException:  # Ctrl-C, above all: leave the engine fit for the next call
                self._engine.reset()
                raise
        return [generation.output() for generation in generations]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them."""
        several = bool(messages) and all(isinstance(item, list | tuple) for item in messages)
        conversations: Sequence[Any] = messages if several else [messages]
        prompts = [
            self._frontend.chat_prompt(conversation, **template_options)
            for conversation in conversations
        ]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """What is used when none are given: the model's own defaults, if it has any."""
        return self._frontend.default_params

    def close(self) -> None:
        """Free the weights and the KV cache."""
        with self._lock:
            self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _one_each(params: Params, count: int) -> Sequence[SamplingParams | None]:
    if not isinstance(params, Sequence):
        return [params] * count
    if len(params) != count:
        raise RequestError(f"There are {count:,} prompts but {len(params):,} SamplingParams.")
    return params


def _run(engine: Engine, grammars: Grammars, generations: list[Generation], use_tqdm: bool) -> None:
    owners = {}
    for generation in generations:
        for request in generation.requests:
            owners[request.id] = generation
            engine.add(request, grammars.constraint(request) if request.grammar else None)
    generated = 0
    with tqdm(
        total=len(generations), desc="Generating", unit="prompt", disable=not use_tqdm
    ) as bar:
        while engine.busy:
            finished = set()
            for update in engine.step():
                generation = owners[update.id]
                generated += len(update.token_ids)
                if stopped := generation.apply(update):
                    engine.abort(update.id)
                if (stopped or update.finish_reason) and not generation.unfinished:
                    finished.add(generation)
            if use_tqdm:
                rate = generated / max(bar.format_dict["elapsed"], 1e-3)
                bar.set_postfix_str(f"{rate:,.0f} tokens/s", refresh=False)
                bar.update(len(finished))
