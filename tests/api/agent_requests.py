"""Requests in the shapes that two coding agents send, in the middle of a task."""

PATCH_GRAMMAR = """start: "*** Begin" LF line+ "*** End"
line: "+" /[a-z "]*/ LF
%import common.LF
"""
COMMAND = {
    "type": "object",
    "properties": {"cmd": {"type": "string"}, "timeout_ms": {"type": "number"}},
    "required": ["cmd"],
    "additionalProperties": False,
}


def said(role, kind, text):
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


CODEX = {
    "instructions": "Be brief.",
    "input": [
        said("developer", "input_text", "No network."),
        said("user", "input_text", "<cwd>/src</cwd>"),
        said("user", "input_text", "Add a line."),
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Look first."}],
            "encrypted_content": None,
        },
        said("assistant", "output_text", "Looking.") | {"phase": "commentary"},
        {"type": "function_call", "name": "run", "arguments": '{"cmd":"ls"}', "call_id": "call_1"},
        {"type": "function_call_output", "call_id": "call_1", "output": "a.txt"},
        {"type": "custom_tool_call", "name": "patch", "input": "+a\n", "call_id": "call_2"},
        {"type": "custom_tool_call_output", "call_id": "call_2", "output": "Bad patch"},
    ],
    "tools": [
        {"type": "function", "name": "run", "strict": False, "parameters": COMMAND},
        {
            "type": "custom",
            "name": "patch",
            "description": "Edit files.",
            "format": {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR},
        },
        {
            "type": "namespace",
            "name": "mcp__notes__",
            "description": "A server of notes.",
            "tools": [{"type": "function", "name": "read", "parameters": {"type": "object"}}],
        },
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
    "store": False,
    "stream": True,
    "stream_options": {"reasoning_summary_delivery": "sequential"},
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "0199",
    "text": {"verbosity": "low"},
    "client_metadata": {"x-codex-installation-id": "1"},
}

CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
CLAUDE_CODE_HEADERS = {
    "anthropic-version": "2023-06-01",
    "anthropic-beta": "claude-code-20250219,interleaved-thinking-2025-05-14",
}
CLAUDE_CODE = {
    "max_tokens": 32000,
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cch=0a1b2;"},
        {"type": "text", "text": "Be brief."} | CACHED,
        {"type": "text", "text": "No network."} | CACHED,
    ],
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "<cwd>/src</cwd>"},
                {"type": "text", "text": "Go."},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "redacted_thinking", "data": "AAAA"},
                {"type": "thinking", "thinking": "Look first.", "signature": "x"},
                {"type": "text", "text": "Looking."},
                {"type": "tool_use", "id": "toolu_1", "name": "run", "input": {"cmd": "ls"}},
                {"type": "tool_use", "id": "toolu_2", "name": "run", "input": {"cmd": "cat"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "toolu_1", "content": "a.txt"},
                {
                    "type": "tool_result",
                    "tool_use_id": "toolu_2",
                    "content": [{"type": "text", "text": "Denied"}],
                    "is_error": True,
                },
                {"type": "text", "text": "Hurry."} | CACHED,
            ],
        },
    ],
    "tools": [
        {
            "name": "run",
            "description": "Run a command.",
            "input_schema": COMMAND | {"$schema": "https://json-schema.org/draft/2020-12/schema"},
        }
    ],
    "metadata": {"user_id": "1"},
    "thinking": {"type": "adaptive"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
    "stream": True,
}
