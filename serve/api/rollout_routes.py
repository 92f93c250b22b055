"""Routes for trainers, with SGLang's names and fields. They block, so none is async."""

from typing import Literal

from fastapi import APIRouter
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import BaseModel

from serve.api.errors import describe
from serve.errors import RequestError, UnavailableError
from serve.service import PauseMode, Service


class PauseRequest(BaseModel):
    mode: PauseMode = "abort"


class UpdateRequest(BaseModel):
    model_path: str
    weight_version: str | None = None
    abort_all_requests: bool = False
    keep_pause: bool = False
    load_format: Literal["auto", "safetensors", "pt"] | None = None
    flush_cache: Literal[True] = True  # KV from old weights is never used


class MemoryRequest(BaseModel):
    tags: list[str] | None = None


def rollout_routes(service: Service) -> APIRouter:
    router, rollouts = APIRouter(), service.rollouts

    @router.post("/pause_generation")
    def pause_generation(request: PauseRequest | None = None) -> dict[str, str]:
        service.pause((request or PauseRequest()).mode)
        return {"status": "ok", "message": "Generation is paused."}

    @router.post("/continue_generation")
    def continue_generation() -> dict[str, str]:
        rollouts.resume()
        return {"status": "ok", "message": "Generation goes on."}

    @router.post("/update_weights_from_disk")
    def update_weights_from_disk(request: UpdateRequest) -> Response:
        if request.abort_all_requests:
            service.tracker.abort_all()
        stats = service.stats
        try:
            version = rollouts.update_from_disk(
                request.model_path, request.weight_version, pause=request.keep_pause
            )
        except (RequestError, UnavailableError) as error:
            status, body = describe(error)
            return JSONResponse({"success": False, "message": str(error), **body}, status)
        return JSONResponse(
            {
                "success": True,
                "message": "The weights were updated.",
                "weight_version": version,
                "num_paused_requests": stats.running + stats.waiting,
            }
        )

    @router.get("/flush_cache")
    @router.post("/flush_cache")
    def flush_cache() -> Response:
        rollouts.flush_cache()
        return PlainTextResponse("Cache flushed.\n")

    @router.post("/release_memory_occupation")
    def release_memory_occupation(request: MemoryRequest | None = None) -> None:
        rollouts.release_memory(request.tags if request else None)

    @router.post("/resume_memory_occupation")
    def resume_memory_occupation(request: MemoryRequest | None = None) -> None:
        rollouts.occupy_memory(request.tags if request else None)

    return router
