"""As much of an OpenAI client as `lockstep chat` needs."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx2

from serve.errors import EngineError, RequestError, StartupError


class Piece(NamedTuple):
    """What one chunk adds to a reply."""

    reasoning: str
    content: str


class ChatClient:
    """A connection to one server, whose failures become errors that say what to do."""

    def __init__(self, url: str, api_key: str | None) -> None:
        url = url.rstrip("/") if "://" in url else f"http://{url.rstrip('/')}"
        self._url = url if url.count("/") > 2 else f"{url}/v1"
        # No limit on reading: the server may be loading its model, or have a long queue.
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx2.Timeout(None, connect=10),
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
            for sent in httpx2.EventSource(response):
                if sent.data in ("", "[DONE]"):
                    continue
                event = json.loads(sent.data)
                if "error" in event:
                    raise EngineError(event["error"]["message"])
                for delta in (choice["delta"] for choice in event["choices"]):
                    yield Piece(delta.get("reasoning") or "", delta.get("content") or "")

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def _request(self, method: str, path: str, body: object = None) -> Iterator[httpx2.Response]:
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
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise EngineError(
                f"No answer from {self._url}: {error}. Is `lockstep serve` running there?"
            ) from None
        except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError):
            raise EngineError(f"{self._url} does not answer as an OpenAI API does.") from None
