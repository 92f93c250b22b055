"""The special tokens that a tokenizer puts around one text or a pair.

With these known, a query is tokenized once for all its documents, and cutting a text loses none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Place(NamedTuple):
    """One special token, or where a whole text goes."""

    text: int | None  # 0 or 1; None for a special token
    token: int = 0
    token_type: int = 0


class Framed(NamedTuple):
    tokens: list[int]
    second_text: int | None  # the first token of type 1


@dataclass(frozen=True, slots=True)
class Frame:
    places: Sequence[Place] = (Place(0),)

    @property
    def special_tokens(self) -> int:
        return sum(place.text is None for place in self.places)

    def around(self, texts: Sequence[list[int]], length: int) -> Framed:
        """In at most `length` tokens. Texts lose their ends, and the longer of a pair first."""
        room = length - self.special_tokens
        kept = [room] * len(texts)
        if len(texts) == 2:
            shorter = int(len(texts[1]) < len(texts[0]))
            kept[shorter] = min(len(texts[shorter]), room // 2)
            kept[1 - shorter] -= kept[shorter]
        tokens: list[int] = []
        second_text = None
        for text, token, token_type in self.places:
            if token_type and second_text is None:
                second_text = len(tokens)
            tokens += [token] if text is None else texts[text][: kept[text]]
        return Framed(tokens, second_text)
