"""The model's tokenizer and chat template, through transformers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from serve.errors import RequestError, StartupError
from serve.models.config_reader import transformers_config
from serve.models.hub import read_json
from serve.sampling_params import unicode_text

Message = Mapping[str, Any]

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    """A folder with no tokenizer serves token ids alone, and all of its text is empty."""

    def __init__(self, folder: Path) -> None:
        present = any((folder / name).is_file() for name in _VOCABULARY_FILES)
        self._tokenizer = _load(folder) if present else None
        self.eos_token_id: int | None = None
        self.special_ids: frozenset[int] = frozenset()
        if self._tokenizer is not None:
            self.eos_token_id = self._tokenizer.eos_token_id
            added = self._tokenizer.added_tokens_decoder
            self.special_ids = frozenset(
                [*self._tokenizer.all_special_ids, *(i for i in added if added[i].special)]
            )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        unicode_text("prompt", text)
        return self._required().encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, token_ids: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def render_chat(self, messages: Sequence[Message]) -> str:
        """The prompt for a conversation. It has its special tokens already, so add none."""
        tokenizer = self._required()
        if not tokenizer.chat_template:
            raise RequestError("This model has no chat template. Send it a plain prompt instead.")
        if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise RequestError("messages must be one or more objects with a role.", "messages")
        conversation = [{**m, "content": _text_of(m.get("content"))} for m in messages]
        try:
            return tokenizer.apply_chat_template(
                conversation, tokenize=False, add_generation_prompt=True
            )
        except (
            Exception
        ) as error:  # a template is the model's own program, and raises what it likes
            raise RequestError(f"The chat template refused: {error}", "messages") from None

    def _required(self) -> Any:
        if self._tokenizer is None:
            raise RequestError("This model has no tokenizer. Give the prompt as token ids.")
        return self._tokenizer


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer, LlamaTokenizer

    try:
        if (folder / "tokenizer.model").is_file() and not (folder / "tokenizer.json").is_file():
            # Left to choose, transformers may drop BOS and collapse runs of spaces.
            settings = folder / "tokenizer_config.json"
            add_bos = not settings.is_file() or read_json(settings).get("add_bos_token", True)
            return LlamaTokenizer.from_pretrained(folder, add_bos_token=add_bos)
        config = transformers_config(read_json(folder / "config.json"))
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        reason = " ".join(str(error).split())
        raise StartupError(f"The tokenizer in {folder} did not load: {reason}") from None


def _text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    parts: Sequence[Any] = content if isinstance(content, Sequence) else [content]
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise RequestError(f"Only text content is supported, not {kind!r}.", "messages")
        texts.append(part["text"])
    return "\n".join(texts)
