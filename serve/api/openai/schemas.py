"""The fields that completions and chat share. Ranges are checked by `SamplingParams`."""

from dataclasses import fields, replace
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from serve.api.bodies import Items, Schema
from serve.errors import RequestError
from serve.sampling_params import MAX_SAMPLES, SamplingParams, StructuredOutputsParams

# Fields of OpenAI's and vLLM's that we cannot honour, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "function_call": ("none",),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "kv_transfer_params": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_embeds": (),
    "store": (False,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "web_search_options": (),
    # Each of these is honoured by one of the two routes.
    "add_special_tokens": (False,),
    "echo": (False,),
    "max_completion_tokens": (),
    "tools": ([],),
    "top_logprobs": (0,),
}
_SUCCESSORS = {"guided": "structured_outputs", "functions": "tools", "function": "tool_choice"}


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Schema):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class GenerationRequest(Schema, extra="allow"):
    """A request to generate, with OpenAI's fields and vLLM's."""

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
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    seed: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[StrictInt] | None = None
    allowed_token_ids: Items[StrictInt] | None = None
    bad_words: Items[str] | None = None
    thinking_token_budget: int | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = None
    request_id: Annotated[str, Field(pattern="^[ -~]{0,200}$")] = ""
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0

    @property
    def num_sequences(self) -> int:
        """An `n` that is out of range counts as 1, so that it is refused for what it is."""
        return self.n if self.n and 1 <= self.n <= MAX_SAMPLES else 1

    def sampling_params(self, defaults: SamplingParams, **overrides: Any) -> SamplingParams:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                successor = _SUCCESSORS.get(name.partition("_")[0])
                advice = f" Use {successor}." if successor else ""
                raise RequestError(f"{name} is not supported here.{advice}", name)
        stated = {option.name: getattr(self, option.name) for option in fields(SamplingParams)}
        given = {name: value for name, value in stated.items() if value not in (None, "")}
        given["structured_outputs"] = self._structure()
        return replace(defaults, **given | overrides)

    def _structure(self) -> StructuredOutputsParams | None:
        given = {k: v for k, v in (self.structured_outputs or {}).items() if v not in (None, False)}
        if unknown := given.keys() - {option.name for option in fields(StructuredOutputsParams)}:
            raise RequestError(
                f"structured_outputs.{min(unknown):.80} is not supported.", "structured_outputs"
            )
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return StructuredOutputsParams(**given) if given else None
        if given:
            raise RequestError(
                "Give response_format or structured_outputs, not both.", "response_format"
            )
        if wanted.type == "json_object":
            return StructuredOutputsParams(json_object=True)
        if wanted.json_schema is None:
            raise RequestError("response_format has no json_schema.", "response_format")
        return StructuredOutputsParams(json=wanted.json_schema.definition)
