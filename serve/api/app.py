"""Assembles the HTTP app."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from serve.api.admission import Admission
from serve.api.errors import handle_errors
from serve.api.metrics import Metrics
from serve.api.middleware import LimitBody, RequestLog, RequireKey
from serve.api.openai.routes import openai_routes
from serve.api.operator_routes import OPEN_PATHS, operator_routes
from serve.api.rollout_routes import rollout_routes
from serve.service import Service


@dataclass(frozen=True, slots=True)
class AppOptions:
    model_names: Sequence[str]  # replies and metrics carry the first
    api_keys: Sequence[str]  # with none, anyone is served
    allowed_origins: Sequence[str]
    max_request_bytes: int
    max_num_queued_reqs: int
    enable_rollout_control: bool


def create_app(service: Service, options: AppOptions) -> tuple[ASGIApp, Metrics]:
    admission = Admission(options.max_num_queued_reqs)
    metrics = Metrics(service, admission, options.model_names[0])
    service.observers.append(metrics)

    # The documentation pages would load scripts from another host.
    app = FastAPI(
        title="Lockstep",
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    handle_errors(app)
    app.include_router(
        openai_routes(service, options.model_names),
        dependencies=admission.dependencies(),
    )
    app.include_router(operator_routes(service, metrics))
    if options.enable_rollout_control:
        app.include_router(rollout_routes(service))
    return _with_middleware(app, options), metrics


def _with_middleware(app: ASGIApp, options: AppOptions) -> ASGIApp:
    """From the inside out. All of it wraps FastAPI, so that a 500 gets its headers too."""
    app = LimitBody(app, options.max_request_bytes)
    if options.api_keys:
        app = RequireKey(app, options.api_keys, OPEN_PATHS)
    if options.allowed_origins:  # outside the key, which a browser's preflight never carries
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    return RequestLog(app, quiet_paths=OPEN_PATHS)
