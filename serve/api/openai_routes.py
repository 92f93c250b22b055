"""The OpenAI API's routes."""

import time

from fastapi import APIRouter, Response

from serve.api.completions import Completions
from serve.api.delivery import Delivery
from serve.api.replies import Json
from serve.api.schemas import ChatRequest, CompletionRequest
from serve.service import Service


def openai_routes(service: Service, completions: Completions) -> APIRouter:
    router, created = APIRouter(), int(time.time())

    def generate(request: CompletionRequest | ChatRequest) -> Response:
        job = completions.prepare(request)
        return Delivery(request, job.reply, service.stream(job.generations))

    def card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "lockstep",
            "max_model_len": service.frontend.max_length,
        }

    # These two are not async, so FastAPI runs them, and their tokenizing, off the event loop.
    @router.post("/v1/completions")
    def complete(request: CompletionRequest) -> Response:
        return generate(request)

    @router.post("/v1/chat/completions")
    def chat(request: ChatRequest) -> Response:
        return generate(request)

    @router.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card(name) for name in completions.model_names]}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        completions.check_model(name)
        return card(name)

    return router
