"""The routes for those who run the server: its metrics, version and page."""

import base64
import hashlib
import re
from importlib import metadata, resources

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from serve.api.metrics import Metrics


def operator_routes(metrics: Metrics) -> APIRouter:
    router = APIRouter()
    html = resources.files("serve.api").joinpath("page.html").read_text("utf-8")
    page_headers = {"Content-Security-Policy": _policy(html)}

    @router.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.exposition(), media_type="text/plain; version=0.0.4")

    @router.get("/version")
    async def version() -> dict[str, str]:
        try:
            return {"version": metadata.version("lockstep-serve")}
        except metadata.PackageNotFoundError:  # run from a checkout that was never installed
            return {"version": "0+unknown"}

    @router.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(html, headers=page_headers)

    return router


def _policy(html: str) -> str:
    """Lets the page run its own script and style and reach this server, and nothing else."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join(rules)
