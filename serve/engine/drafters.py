"""Guessing a sequence's next tokens, so that one step can check several."""

from dataclasses import dataclass, fields
from typing import Any, Protocol, Self

from serve.errors import StartupError

_MAX_DRAFT = 32
_LONGEST_REST = 32  # steps


class Drafter(Protocol):
    """Guesses the next tokens of one sequence."""

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        """Up to `limit` tokens that may follow. `tokens` only ever grows between calls."""

    def learn(self, drafted: int, accepted: int) -> None: ...


@dataclass(frozen=True, slots=True)
class NgramSettings:
    """The contents of `speculative_config`."""

    num_speculative_tokens: int = 8
    prompt_lookup_max: int = 5
    prompt_lookup_min: int = 2

    @classmethod
    def from_config(cls, options: dict[str, Any]) -> Self:
        names = [field.name for field in fields(cls)]
        settings = {name: value for name, value in options.items() if name != "method"}
        if (method := options.get("method", "ngram")) != "ngram":
            raise StartupError(f"The only speculative method is 'ngram', not {method!r}.")
        for name, value in settings.items():
            if name not in names:
                raise StartupError(
                    f"speculative_config takes method, {', '.join(names)}, but not {name!r}."
                )
            if type(value) is not int or not 0 < value <= _MAX_DRAFT:
                raise StartupError(f"{name} must be from 1 to {_MAX_DRAFT}, not {value!r}.")
        if settings.get("prompt_lookup_min", 0) > settings.get("prompt_lookup_max", _MAX_DRAFT):
            raise StartupError("prompt_lookup_min cannot be greater than prompt_lookup_max.")
        return cls(**settings)


class NgramDrafter:
    """Finds where the last few tokens stood before, and guesses that the same will follow.

    Drafts lengthen while they hit. After each miss in a row it rests for twice as long.
    """

    def __init__(self, settings: NgramSettings) -> None:
        self._most = settings.num_speculative_tokens
        bounds = settings.prompt_lookup_min, settings.prompt_lookup_max
        self._ngram_sizes = range(max(bounds), min(bounds) - 1, -1)
        self._text = ""  # a character for each token, since searching a string is fast
        self._length = 1
        self._misses = self._rest = 0

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        if self._rest:
            self._rest -= 1
            return []
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        for size in self._ngram_sizes:
            found = self._text.rfind(self._text[-size:], 0, -1)
            if found >= 0:
                return tokens[found + size : found + size + min(limit, self._length)]
        return []

    def learn(self, drafted: int, accepted: int) -> None:
        wanted = max(self._length, 2 * accepted + 1) if accepted == drafted else accepted + 1
        self._length = min(self._most, wanted)
        self._misses = 0 if accepted else self._misses + 1
        self._rest = min(2**self._misses // 2 - 1, _LONGEST_REST) if self._misses else 0
