"""From a checked request body to generations, for the routes and the batch command alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from serve.api.errors import UnknownModelError
from serve.api.openai.chat import ChatReply
from serve.api.openai.completions import CompletionReply
from serve.api.openai.replies import Reply
from serve.api.openai.schemas import ChatRequest, CompletionRequest
from serve.text.frontend import Frontend, Prompt
from serve.text.generation import Generation
from serve.text.turn import Turn


@dataclass(frozen=True, slots=True)
class Job:
    generations: list[Generation]
    reply: Reply  # turns their outputs into chunks if the request streams, and else into a body


class Completions:
    def __init__(self, frontend: Frontend, model_names: Sequence[str]) -> None:
        self.frontend, self.model_names = frontend, model_names

    def check_model(self, name: str | None) -> None:
        if name and name not in self.model_names:
            raise UnknownModelError(f"This server has {self.model_names[0]!r}, not {name[:200]!r}.")

    def prepare(self, request: CompletionRequest | ChatRequest) -> Job:
        """Everything that can be refused is refused here. It blocks: keep it off the event loop."""
        self.check_model(request.model)
        frontend, model = self.frontend, self.model_names[0]
        params = request.sampling_params(frontend.default_params)
        prepare = partial(
            frontend.prepare,
            params=params,
            must_fit=request.token_limit is not None,
            priority=request.priority,
        )
        reply: Reply
        if isinstance(request, ChatRequest):
            text, template = request.render(frontend)
            turn = Turn.after(text, template, request.tool_use())
            generations = [prepare(self._prompt(text, False, request.cache_salt), turn=turn)]
            reply = ChatReply(model, request, params, frontend.tokenizer, turn)
        else:
            generations = [
                prepare(self._prompt(each, request.add_special_tokens, request.cache_salt))
                for each in request.prompts()
            ]
            reply = CompletionReply(model, request, params, frontend.tokenizer)
        for generation in generations:
            generation.output_kind = "delta" if request.stream else "final"
        return Job(generations, reply)

    def _prompt(self, given: str | list[int], add_special_tokens: bool, salt: str | None) -> Prompt:
        if isinstance(given, str):
            ids = self.frontend.tokenizer.encode(given, add_special_tokens)
            return {"prompt": given, "prompt_token_ids": ids, "cache_salt": salt}
        return {"prompt_token_ids": given, "cache_salt": salt}
