"""The fields that every API takes on how to sample. Ranges are checked by `SamplingParams`."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, StrictInt

from serve.api.bodies import Items, Schema
from serve.errors import RequestError
from serve.sampling_params import SamplingParams, StructuredOutputsParams

_SUCCESSORS = dict.fromkeys(("guided", "regex", "ebnf"), "structured_outputs")
_SUCCESSORS |= {"functions": "tools", "function": "tool_choice"}


class SamplingFields(Schema, extra="allow"):
    """What a request to generate has in any API. Most of the names are vLLM's."""

    # Fields of the API that we cannot honour, with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]]

    model: str | None = None
    stream: bool = False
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
    structured_outputs: dict[str, Any] | None = None
    cache_salt: str | None = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0

    @property
    def num_sequences(self) -> int:
        return 1

    def sampling_params(self, defaults: SamplingParams, **overrides: Any) -> SamplingParams:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported and value not in self.unsupported[name]:
                successor = _SUCCESSORS.get(name.partition("_")[0])
                advice = f" Use {successor}." if successor else ""
                raise RequestError(f"{name} is not supported here.{advice}", name)
        stated = {option.name: vars(self).get(option.name) for option in fields(SamplingParams)}
        given = {name: value for name, value in stated.items() if value not in (None, "")}
        given["structured_outputs"] = self._structure()
        return replace(defaults, **given | overrides)

    def formats(self) -> Mapping[str, StructuredOutputsParams | None]:
        """What the API's own fields require of the answer, by the name of each."""
        return {}

    def _structure(self) -> StructuredOutputsParams | None:
        wanted = {name: each for name, each in self.formats().items() if each}
        given = {k: v for k, v in (self.structured_outputs or {}).items() if v not in (None, False)}
        if unknown := given.keys() - {option.name for option in fields(StructuredOutputsParams)}:
            raise RequestError(
                f"structured_outputs.{min(unknown):.80} is not supported.", "structured_outputs"
            )
        if given:
            wanted["structured_outputs"] = StructuredOutputsParams(**given)
        if len(wanted) > 1:
            first, second, *_ = wanted
            raise RequestError(f"Give {first} or {second}, not both.", first)
        return next(iter(wanted.values()), None)
