"""The routes."""

import time

from fastapi import FastAPI, HTTPException, Response

from serve.api.delivery import Delivery
from serve.api.errors import UnknownModelError, handle_errors
from serve.api.replies import ChatReply, CompletionReply, Json, Reply
from serve.api.schemas import ChatRequest, CompletionRequest, GenerationRequest
from serve.service import Service
from serve.text.frontend import Prompt


def create_app(service: Service, model_name: str) -> FastAPI:
    # The documentation pages would load scripts from another host.
    app = FastAPI(
        title="Lockstep",
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    handle_errors(app)
    frontend = service.frontend
    card = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "lockstep",
        "max_model_len": frontend.max_length,
    }

    def check_model(name: str | None) -> None:
        if name and name != model_name:
            raise UnknownModelError(f"This server has {model_name!r}, not {name[:200]!r}.")

    def generate(request: GenerationRequest, prompts: list[Prompt], kind: type[Reply]) -> Response:
        """Everything that can be refused is refused here, before any event is sent."""
        check_model(request.model)
        params = request.sampling_params(frontend.default_params)
        must_fit = request.token_limit is not None
        generations = [frontend.prepare(prompt, params, must_fit=must_fit) for prompt in prompts]
        return Delivery(request, kind(model_name, params), service.stream(generations))

    # These two are not async, so FastAPI runs them, and their tokenizing, off the event loop.
    @app.post("/v1/completions")
    def complete(request: CompletionRequest) -> Response:
        return generate(request, request.prompts(), CompletionReply)

    @app.post("/v1/chat/completions")
    def chat(request: ChatRequest) -> Response:
        prompt = frontend.chat_prompt([message.model_dump() for message in request.messages])
        return generate(request, [prompt], ChatReply)

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        check_model(name)
        return card

    @app.get("/health")
    async def health() -> Response:
        if service.failure:
            raise HTTPException(503, service.failure)
        return Response()

    return app
