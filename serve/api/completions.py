"""From a checked request body to generations, for the routes and the batch command alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from serve.api.errors import UnknownModelError
from serve.api.replies import ChatReply, CompletionReply, Reply
from serve.api.schemas import ChatRequest, CompletionRequest
from serve.text.frontend import Frontend
from serve.text.generation import Generation


@dataclass(frozen=True, slots=True)
class Job:
    generations: list[Generation]
    reply: Reply  # turns their outputs into a response body, or into chunks


class Completions:
    def __init__(self, frontend: Frontend, model_names: Sequence[str]) -> None:
        self.frontend, self.model_names = frontend, model_names

    def check_model(self, name: str | None) -> None:
        if name and name not in self.model_names:
            raise UnknownModelError(f"This server has {self.model_names[0]!r}, not {name[:200]!r}.")

    def prepare(self, request: CompletionRequest | ChatRequest) -> Job:
        """Everything that can be refused is refused here. It blocks: keep it off the event loop."""
        self.check_model(request.model)
        frontend = self.frontend
        params = request.sampling_params(frontend.default_params)
        reply: Reply
        if isinstance(request, ChatRequest):
            prompts = [frontend.chat_prompt([message.model_dump() for message in request.messages])]
            reply = ChatReply(self.model_names[0], params)
        else:
            prompts, reply = request.prompts(), CompletionReply(self.model_names[0], params)
        must_fit = request.token_limit is not None
        return Job([frontend.prepare(each, params, must_fit=must_fit) for each in prompts], reply)
