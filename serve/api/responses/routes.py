"""The Responses API's routes."""

from collections.abc import Sequence

from fastapi import APIRouter, HTTPException, Request, Response

from serve.api.bodies import ThreadedBodyRoute
from serve.api.delivery import json_response
from serve.api.encoding import Json
from serve.api.jobs import ServedModel
from serve.api.responses.request import ResponsesRequest
from serve.api.responses.store import ResponseStore
from serve.tracker import RequestTracker


def responses_routes(
    model: ServedModel, tracker: RequestTracker, api_keys: Sequence[str], store_bytes: int
) -> APIRouter:
    """Each key has a store and an equal share, so none can read or push out another's responses."""
    router, owners = APIRouter(route_class=ThreadedBodyRoute), set(api_keys) or {""}
    stores = {owner: ResponseStore(store_bytes // len(owners)) for owner in owners}

    def store_of(http: Request) -> ResponseStore:
        return stores[http.scope.get("auth", "")]

    @router.post("/v1/responses")
    async def create_response(request: ResponsesRequest, http: Request) -> Response:
        return await model.respond(request.using(store_of(http)), tracker)

    @router.get("/v1/responses/{response_id}")
    async def retrieve_response(response_id: str, http: Request, stream: bool = False) -> Response:
        if stream:
            raise HTTPException(400, "A stored response cannot be streamed. Leave stream out.")
        if response := store_of(http).get(response_id):
            return json_response(response.body)
        raise HTTPException(404, store_of(http).missing(response_id))

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, http: Request) -> Json:
        if store_of(http).delete(response_id):
            return {"id": response_id, "object": "response.deleted", "deleted": True}
        raise HTTPException(404, store_of(http).missing(response_id))

    return router
