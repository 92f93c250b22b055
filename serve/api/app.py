"""Assembles the HTTP app."""

from fastapi import FastAPI, HTTPException, Response

from serve.api.completions import Completions
from serve.api.errors import handle_errors
from serve.api.openai_routes import openai_routes
from serve.service import Service


def create_app(service: Service, model_name: str) -> FastAPI:
    # The documentation pages would load scripts from another host.
    app = FastAPI(
        title="Lockstep",
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    handle_errors(app)
    app.include_router(openai_routes(service, Completions(service.frontend, [model_name])))

    @app.get("/health")
    async def health() -> Response:
        if trouble := service.trouble:
            raise HTTPException(503, trouble)
        return Response()

    return app
