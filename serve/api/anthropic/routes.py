"""The Messages API's routes."""

from fastapi import APIRouter, Response

from serve.api.anthropic.request import MessagesRequest, PromptFields
from serve.api.bodies import ThreadedBodyRoute
from serve.api.errors import MESSAGES_PATH
from serve.api.jobs import ServedModel
from serve.tracker import RequestTracker


def anthropic_routes(model: ServedModel, tracker: RequestTracker) -> APIRouter:
    router = APIRouter(route_class=ThreadedBodyRoute)

    @router.post(MESSAGES_PATH)
    async def create_message(request: MessagesRequest) -> Response:
        return await model.respond(request, tracker)

    @router.post(f"{MESSAGES_PATH}/count_tokens")
    def count_tokens(request: PromptFields) -> dict[str, int]:  # FastAPI gives it a thread
        model.check_name(request.model)
        conversation = request.conversation()
        tools = request.tool_use(conversation)
        prompt, _ = model.frontend.chat_template.render_conversation(conversation, tools)
        tokens = model.frontend.tokenizer.encode(prompt, add_special_tokens=False)
        return {"input_tokens": len(tokens)}

    return router
