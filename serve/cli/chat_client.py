"""As much of an OpenAI client as `lockstep chat` needs."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx

from serve.errors import EngineError, RequestError, StartupError


class Piece(NamedTuple):
    reasoning: str
    content: str


class ChatClient:
    def __init__(self, url: str, api_key: str | None) -> None:
        url = url.rstrip("/") if "://" in url else f"http://{url.rstrip('/')}"
        self._url = url if url.count("/") > 2 else f"{url}/v1"
        # No limit on reading: the server may be loading its model, or have a long queue.
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(None, connect=10),
        )

    def first_model(self) -> str:
        with self._request("GET", "models") as response:
            return json.loads(response.read())["data"][0]["id"]

    def stream(
        self, messages: list[dict[str, str]], fields: dict[str, Any]
    ) -> Generator[Piece, None, None]:
        """Closing this hangs up, which ends the request."""
        body = fields | {"messages": messages, "stream": True}
        with self._request("POST", "chat/completions", body) as response:
            for line in response.iter_lines():
                if not line.startswith("data: {"):
                    continue
                event = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise EngineError(event["error"]["message"])
                for delta in (choice["delta"] for choice in event["choices"]):
                    yield Piece(delta.get("reasoning") or "", delta.get("content") or "")

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def _request(self, method: str, path: str, body: object = None) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(
                method,
                f"{self._url}/{path}",
                content=None if body is None else json.dumps(body),
                headers={"Content-Type": "application/json"},
            ) as response:
                if response.status_code == 401:
                    raise StartupError("The server needs the right key. Give it with --api-key.")
                if not response.is_success:
                    raise RequestError(json.loads(response.read())["error"]["message"])
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise EngineError(
                f"No answer from {self._url}: {error}. Is `lockstep serve` running there?"
            ) from None
        except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError):
            raise EngineError(f"{self._url} does not answer as an OpenAI API does.") from None
