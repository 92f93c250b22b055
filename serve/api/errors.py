"""The status of each error, and its body in OpenAI's shape, which the whole server uses."""

import json
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from serve.errors import EngineError, OverloadedError, RequestError, UnavailableError

_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}


class UnknownModelError(RequestError):
    """A request names a model that is not served here."""


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    status, message, param, code = 500, str(error), None, None
    match error:
        case UnknownModelError():
            status, param, code = 404, "model", "model_not_found"
        case OverloadedError():
            status, code = 429, _CODES[429]
        case RequestError():
            status, param = 400, error.param
        case RequestValidationError() | ValidationError():
            status, (message, param) = 400, _first_problem(error)
        case HTTPException():
            status, message, code = error.status_code, error.detail, _CODES.get(error.status_code)
        case UnavailableError():
            status = 503
        case EngineError():
            pass
        case _:
            message = "The server failed. Its log has the cause."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    if isinstance(error, OverloadedError):
        headers = {"Retry-After": "1"}
    # Escaped to ASCII, since a message may quote input that is not valid Unicode.
    return Response(json.dumps(body), status, headers, media_type="application/json")


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return error_response(error)

    invalid = RequestError, RequestValidationError, ValidationError
    for kind in (*invalid, HTTPException, EngineError, Exception):
        app.add_exception_handler(kind, respond)


def _first_problem(error: RequestValidationError | ValidationError) -> tuple[str, str | None]:
    problem = error.errors()[0]
    if problem["type"] == "json_invalid":
        return f"The body is not valid JSON: {problem['ctx']['error']}.", None
    path = [str(part) for part in problem["loc"]]
    if isinstance(error, RequestValidationError):
        del path[0]  # "body"
    if not path and problem["type"] == "value_error":
        return f"{problem['msg']}.", None
    if not path:
        return "The body must be a JSON object, sent as Content-Type: application/json.", None
    return f"{'.'.join(path)}: {problem['msg']}.", path[0]
