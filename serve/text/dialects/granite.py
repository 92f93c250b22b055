"""The calls of Granite 3: `<|tool_call|>[{...}, {...}]`."""

from serve.text.dialects.json_calls import JsonCalls

CALLS = JsonCalls(
    signs=("<|tool_call|>",),
    rank=2,
    markers=("<|tool_call|>", "<tool_call>"),
    begin="[",
    separator=", ",
    end="]",
)
