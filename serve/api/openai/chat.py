"""The choices of /v1/chat/completions."""

import secrets
import string

from serve.api.openai.replies import ChoiceWriter, Json, Reply, ranked
from serve.api.openai.schemas import ChatRequest
from serve.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from serve.sampling_params import SamplingParams
from serve.text.tokenizer import Tokenizer
from serve.text.turn import Turn
from serve.text.turn_parser import CallDelta, TurnParser

_ROLE: Json = {"role": "assistant", "content": None}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    request: ChatRequest

    def __init__(
        self,
        model: str,
        request: ChatRequest,
        params: SamplingParams,
        tokenizer: Tokenizer,
        turn: Turn,
    ) -> None:
        super().__init__(model, request, params, tokenizer)
        self._turn = turn

    def _writer(self, output: RequestOutput) -> ChoiceWriter:
        return _MessageWriter(self, TurnParser(self._turn))

    def _opening(self, output: RequestOutput) -> Json:
        return self.prompt_fields(output)

    def _roll_call(self) -> list[Json]:
        """OpenAI's stream helper needs choices to appear in order, and any may speak first.

        Nor does it look at the first chunk's finish reason before it parses the content.
        """
        logprobs: Json | None = {"content": []} if self.request.logprobs else None
        fields: Json = {"delta": _ROLE, "logprobs": logprobs, "finish_reason": None}
        if self.request.return_token_ids:
            fields["token_ids"] = []
        return [{"index": index} | fields for index in range(self.params.n)]


class _MessageWriter:
    def __init__(self, reply: ChatReply, parser: TurnParser) -> None:
        self._reply, self._parser = reply, parser

    def write(self, news: CompletionOutput) -> Json | None:
        reply, message = self._reply, self._message(news)
        if not (message or news.finish_reason or reply.shows_tokens):
            return None
        if not reply.request.stream:
            message = _ROLE | message
        fields: Json = {"delta" if reply.request.stream else "message": message}
        if news.finish_reason and not self._parser.num_calls:
            message["content"] = message.get("content") or ""  # null only beside calls
        elif news.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        if news.logprobs is not None:
            content = list(map(self._position, news.token_ids, news.logprobs))
            fields["logprobs"] = {"content": content}
        return fields

    def _message(self, news: CompletionOutput) -> Json:
        delta = self._parser.feed(news.text, last=bool(news.finish_reason))
        message: Json = {"content": delta.content} if delta.content else {}
        if delta.reasoning and self._reply.request.include_reasoning:
            # Clients know it by one name or the other.
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [self._call(*item) for item in delta.calls.items()]
        return message

    def _call(self, index: int, delta: CallDelta) -> Json:
        place = {"index": index} if self._reply.request.stream else {}
        if delta.name is None:
            return place | {"function": {"arguments": delta.arguments}}
        # Mistral's templates refuse any id but nine letters and digits.
        id_ = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        function = {"name": delta.name, "arguments": delta.arguments}
        return place | {"id": id_, "type": "function", "function": function}

    def _position(self, token: int, entry: Logprobs) -> Json:
        top = [self._token(*item) for item in ranked(entry)[: self._reply.params.logprobs]]
        return self._token(token, entry[token]) | {"top_logprobs": top}

    def _token(self, token: int, logprob: Logprob) -> Json:
        reply, text = self._reply, logprob.decoded_token
        partial = "\N{REPLACEMENT CHARACTER}" in text
        return {
            "token": reply.token_name(token, text),
            "logprob": logprob.logprob,
            "bytes": list(reply.tokenizer.partial_bytes(token) if partial else text.encode()),
        }
