"""The calls of Mistral 7B and Nemo: `[TOOL_CALLS][{...}, {...}]`."""

from serve.text.dialects.json_calls import JsonCalls

CALLS = JsonCalls(
    signs=("[TOOL_CALLS]",),
    rank=4,  # later Mistrals use its marker
    markers=("[TOOL_CALLS]",),
    begin="[",
    separator=", ",
    end="]",
)
