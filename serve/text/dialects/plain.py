"""The calls of a model whose own format we do not know: `{...}; {...}`."""

from serve.errors import RequestError
from serve.text.conversation import ToolUse
from serve.text.dialects.json_calls import JsonCalls


class PlainCalls(JsonCalls):
    """Bare JSON, which only a grammar will make the model write."""

    def check(self, tools: ToolUse) -> None:
        if tools.functions and not tools.required:
            raise RequestError(
                'tool_choice "auto" needs a chat template with a known format of tool calls, and '
                'this one has none. Use "required", "none" or a name.',
                "tool_choice",
            )


# The signs are of formats that would pass for Hermes' or Mistral's, whose markers they borrow.
CALLS = PlainCalls(
    signs=("<function=", "<arg_key>", "[ARGS]"), rank=1, markers=(), separator="; ", bare=True
)
