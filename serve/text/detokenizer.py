"""Decodes tokens one at a time, into the same text as decoding them all at once."""

from collections.abc import Sequence, Set
from itertools import islice

from serve.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MAX_CONTEXT = 8


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after some context.

    SentencePiece drops the leading space of a first token, and a character may be split over
    several. The bytes of a character that is never completed are left out.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: Set[int] = frozenset()
    ) -> None:
        self._decode = tokenizer.decode
        self._skipped = skipped
        self._pending: list[int] = []  # tokens since the last whole character
        self._given = 0  # characters of theirs already returned
        self._set_context(self._prompt_tail(prompt))

    def push(self, token: int) -> str:
        """Return the text that this token completes."""
        if token in self._skipped:
            return ""
        self._pending.append(token)
        text = self._after_context(self._pending)
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._given :]
        if whole and whole == text:
            self._set_context(self._pending)
            self._pending, self._given = [], 0
        else:
            self._given += len(new)
        return new

    def piece(self, token: int) -> str:
        """How this one token would read if it came next."""
        return self._after_context([token])

    def _after_context(self, tokens: list[int]) -> str:
        text = self._decode(self._context + tokens)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(tokens)  # a stray byte has spoilt the context's own

    def _set_context(self, tokens: list[int]) -> None:
        self._context, self._context_text = tokens, self._decode(tokens)

    def _prompt_tail(self, prompt: Sequence[int]) -> list[int]:
        """The fewest last tokens that read as whole characters."""
        tail: list[int] = []
        for token in islice((t for t in reversed(prompt) if t not in self._skipped), _MAX_CONTEXT):
            tail.insert(0, token)
            if _INCOMPLETE not in self._decode(tail):
                break
        return tail
