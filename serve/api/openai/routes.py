"""The OpenAI API's routes, and vLLM's two for the tokenizer."""

import time
from collections.abc import Sequence

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from serve.api.delivery import Delivery
from serve.api.jobs import Completions
from serve.api.openai.replies import Json
from serve.api.openai.schemas import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from serve.errors import RequestError
from serve.service import Service


def openai_routes(service: Service, model_names: Sequence[str]) -> APIRouter:
    completions = Completions(service.frontend, model_names)
    router, frontend, created = APIRouter(), completions.frontend, int(time.time())

    def generate(request: CompletionRequest | ChatRequest) -> Response:
        job = completions.prepare(request)
        return Delivery(request, job.reply, service.tracker.stream(job.generations))

    def card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "lockstep",
            "max_model_len": frontend.max_length,
        }

    # These four are not async, so FastAPI runs them, and their tokenizing, off the event loop.
    @router.post("/v1/completions")
    def complete(request: CompletionRequest) -> Response:
        return generate(request)

    @router.post("/v1/chat/completions")
    def chat(request: ChatRequest) -> Response:
        return generate(request)

    @router.post("/tokenize")
    def tokenize(request: TokenizeRequest) -> Response:
        completions.check_model(request.model)
        if (request.prompt is None) == (not request.messages):
            raise RequestError("Give either a prompt or messages.", "prompt")
        text = request.render(frontend)[0] if request.prompt is None else request.prompt
        special = request.add_special_tokens
        tokens = frontend.tokenizer.encode(
            text, not request.messages if special is None else special
        )
        entries = list(map(frontend.tokenizer.entry, tokens)) if request.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": frontend.max_length}
        return JSONResponse(sizes | {"tokens": tokens, "token_strs": entries})

    @router.post("/detokenize")
    def detokenize(request: DetokenizeRequest) -> Response:
        completions.check_model(request.model)
        frontend.check_vocabulary("tokens", request.tokens)
        return JSONResponse({"prompt": frontend.tokenizer.decode(request.tokens)})

    @router.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card(name) for name in completions.model_names]}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        completions.check_model(name)
        return card(name)

    return router
