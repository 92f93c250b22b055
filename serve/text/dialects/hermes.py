"""The calls of Hermes, Qwen2.5 and Qwen3: each is `<tool_call>{...}</tool_call>`."""

from serve.text.dialects.json_calls import JsonCalls

CALLS = JsonCalls(
    signs=("<tool_call>",),
    rank=3,  # other formats use its tags
    markers=("<tool_call>",),
    begin="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
)
