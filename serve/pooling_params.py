"""How a request's texts are embedded or scored."""

from dataclasses import dataclass

from serve.errors import RequestError
from serve.sampling_params import number

_INT32_MAX = 2**31 - 1


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingParams:
    """The settings of an `embed` or `score` call. docs/embeddings.md describes them."""

    dimensions: int | None = None
    use_activation: bool = True  # the model's normalising of an embedding, or sigmoid of a score
    truncate_prompt_tokens: int | None = None  # -1 for the model's limit
    prompt_name: str | None = None

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            number("dimensions", self.dimensions, int, 1, _INT32_MAX)
        if (kept := self.truncate_prompt_tokens) not in (None, -1):
            number("truncate_prompt_tokens", kept, int, 1, _INT32_MAX)
        if not isinstance(self.use_activation, bool):
            raise RequestError("use_activation must be true or false.", "use_activation")
        if not isinstance(self.prompt_name, str | None):
            raise RequestError("prompt_name must be a string.", "prompt_name")
