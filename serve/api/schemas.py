"""The requests that the API accepts. Ranges are checked by `SamplingParams`."""

from dataclasses import fields, replace
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, StrictInt, model_validator

from serve.errors import RequestError
from serve.sampling_params import SamplingParams
from serve.text.frontend import Prompt


class _Schema(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class StreamOptions(_Schema):
    include_usage: bool = False


class GenerationRequest(_Schema, extra="allow"):
    # Fields of OpenAI's that we cannot honour, with the values that ask for nothing.
    _UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "suffix": ("",),
        "echo": (False,),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[StrictInt] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None

    @property
    def token_limit(self) -> int | None:
        """The most tokens to generate, if the client said."""
        return self.max_tokens

    def sampling_params(self, defaults: SamplingParams) -> SamplingParams:
        for name, value in (self.model_extra or {}).items():
            if value not in self._UNSUPPORTED.get(name, (value,)):
                raise RequestError(f"{name} is not supported.", name)
        stated = {option.name: getattr(self, option.name) for option in fields(SamplingParams)}
        given = {name: value for name, value in stated.items() if value not in (None, "")}
        return replace(defaults, **given | self._own_params())

    def _own_params(self) -> dict[str, Any]:
        return {}


class CompletionRequest(GenerationRequest):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = None

    def prompts(self) -> list[Prompt]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        listed: list[Any] = [self.prompt] if single else list(self.prompt)
        return [item if isinstance(item, str) else {"prompt_token_ids": item} for item in listed]


class ChatMessage(_Schema, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] = ""


class ChatRequest(GenerationRequest):
    messages: list[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def _own_params(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        return {"max_tokens": self.token_limit, "logprobs": logprobs}
