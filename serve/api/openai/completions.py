"""The choices of /v1/completions."""

from collections.abc import Iterable, Sequence

from serve.api.openai.replies import ChoiceWriter, Json, Reply, ranked
from serve.api.openai.schemas import CompletionRequest
from serve.outputs import CompletionOutput, Logprobs, RequestOutput
from serve.text.detokenizer import Detokenizer


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    request: CompletionRequest

    def _writer(self, output: RequestOutput) -> ChoiceWriter:
        return _TextWriter(self, output)


class _TextWriter:
    def __init__(self, reply: CompletionReply, output: RequestOutput) -> None:
        self._reply, self._output = reply, output
        self._opened = False
        self._offset = 0  # in the choice's text, of its next token
        if reply.params.logprobs is not None:
            tokenizer = reply.tokenizer
            skipped = tokenizer.special_ids if reply.params.skip_special_tokens else frozenset()
            self._detokenizer = Detokenizer(tokenizer, output.prompt_token_ids, skipped)

    def write(self, news: CompletionOutput) -> Json | None:
        reply = self._reply
        if not (news.text or news.finish_reason or reply.shows_tokens):
            return None
        fields: Json = {"text": ""} if self._opened else self._open()
        fields["text"] += news.text
        if news.logprobs is not None:
            widths = [len(self._detokenizer.push(token)) for token in news.token_ids]
            table = self._table(news.token_ids, news.logprobs, widths)
            echoed = fields.get("logprobs", {})
            fields["logprobs"] = {key: echoed.get(key, []) + table[key] for key in table}
        return fields

    def _open(self) -> Json:
        reply, output, self._opened = self._reply, self._output, True
        fields = {"text": "", **reply.prompt_fields(output)}
        if not reply.request.echo:
            return fields
        tokens = output.prompt_token_ids
        text = reply.tokenizer.decode(tokens) if output.prompt is None else output.prompt
        if reply.params.logprobs is not None and output.prompt_logprobs:
            pieces = list(map(Detokenizer(reply.tokenizer, []).push, tokens))
            if tokens[0] in reply.tokenizer.special_ids and not text.startswith(pieces[0]):
                pieces[0] = ""  # a BOS that the tokenizer added
            fields["logprobs"] = self._table(tokens, output.prompt_logprobs, map(len, pieces))
        self._offset = len(text)
        return fields | {"text": text}

    def _table(
        self, tokens: list[int], entries: Sequence[Logprobs | None], widths: Iterable[int]
    ) -> Json:
        name, decode = self._reply.token_name, self._reply.tokenizer.decode
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, entry, width in zip(tokens, entries, widths, strict=True):
            text = entry[token].decoded_token if entry else decode([token])
            table["tokens"].append(name(token, text))
            table["token_logprobs"].append(entry[token].logprob if entry else None)
            table["top_logprobs"].append(self._top(entry) if entry else None)
            # Stray bytes before a token come out with it, and count in its width.
            table["text_offset"].append(self._offset + max(0, width - len(text)))
            self._offset += width
        return table

    def _top(self, entry: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, each in ranked(entry):  # of tokens that read alike, the likeliest is kept
            top.setdefault(self._reply.token_name(token, each.decoded_token), each.logprob)
        return top
