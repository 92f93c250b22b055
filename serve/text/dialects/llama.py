"""The calls of Llama 3.1 and later: `{...}; {...}`, perhaps after `<|python_tag|>`."""

from serve.text.dialects.json_calls import JsonCalls

CALLS = JsonCalls(
    signs=("ipython",),
    rank=5,  # the name of a role is the weakest of signs
    markers=("<|python_tag|>",),
    separator="; ",
    arguments_key="parameters",
    bare=True,
)
