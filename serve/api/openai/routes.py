"""The OpenAI API's routes, and vLLM's two for the tokenizer."""

import time

from fastapi import APIRouter, Response
from pydantic import Field, StrictInt

from serve.api.bodies import Items, Schema, ThreadedBodyRoute
from serve.api.delivery import json_response
from serve.api.encoding import WHOLE, Json
from serve.api.jobs import ServedModel
from serve.api.openai.chat import ChatRequest
from serve.api.openai.completions import CompletionRequest
from serve.api.openai.conversations import ChatMessage, ConversationFields
from serve.checkpoints.adapters import Adapter
from serve.errors import RequestError
from serve.tracker import RequestTracker


class TokenizeRequest(ConversationFields):
    model: str | None = None
    prompt: str | None = None
    messages: Items[ChatMessage] = Field(default_factory=list)
    add_special_tokens: bool | None = None  # by default a prompt gets them, and a template has them
    return_token_strs: bool = False


class DetokenizeRequest(Schema):
    model: str | None = None
    tokens: Items[StrictInt]


def openai_routes(model: ServedModel, tracker: RequestTracker) -> APIRouter:
    router, created = APIRouter(route_class=ThreadedBodyRoute), int(time.time())
    frontend = model.frontend

    def card(name: str, adapter: Adapter | None = None) -> Json:
        lineage = {"root": adapter.source, "parent": model.names[0]} if adapter else {}
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "lockstep",
            "max_model_len": frontend.longest_sequence,
            **lineage,
        }

    @router.post("/v1/completions")
    async def complete(request: CompletionRequest) -> Response:
        return await model.respond(request, tracker)

    @router.post("/v1/chat/completions")
    async def chat(request: ChatRequest) -> Response:
        return await model.respond(request, tracker)

    # These two are not async, so FastAPI runs them off the event loop.
    @router.post("/tokenize")
    def tokenize(request: TokenizeRequest) -> Response:
        model.check_name(request.model)
        text, special = request.prompt, request.add_special_tokens
        if (text is None) == (not request.messages):
            raise RequestError("Give either a prompt or messages.", "prompt")
        if text is None:
            text, _ = frontend.chat_template.render_conversation(request.conversation())
        tokenizer = frontend.tokenizer
        tokens = tokenizer.encode(text, not request.messages if special is None else special)
        entries = WHOLE.array(map(tokenizer.entry, tokens)) if request.return_token_strs else None
        body: Json = {"count": len(tokens), "max_model_len": frontend.longest_sequence}
        body |= {"tokens": WHOLE.array(tokens), "token_strs": entries}
        return json_response(WHOLE.encode(body))

    @router.post("/detokenize")
    def detokenize(request: DetokenizeRequest) -> Response:
        model.check_name(request.model)
        frontend.check_vocabulary("tokens", request.tokens)
        text = WHOLE.string(frontend.tokenizer.decode(request.tokens))
        return json_response(WHOLE.encode({"prompt": text}))

    @router.get("/v1/models")
    async def list_models() -> Json:
        adapters = (card(name, adapter) for name, adapter in model.adapters.items())
        return {"object": "list", "data": [*map(card, model.names), *adapters]}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        return card(name, model.check_name(name))

    return router
