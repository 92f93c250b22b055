"""Two tools. One has a `$ref`, which must still resolve inside the grammar of a whole turn."""

FIND = {
    "name": "find",
    "description": "Look an item up",
    "parameters": {
        "type": "object",
        "properties": {"id": {"$ref": "#/$defs/id"}},
        "required": ["id"],
        "additionalProperties": False,
        "$defs": {"id": {"type": "integer", "minimum": 0, "maximum": 99}},
    },
}
NOW = {"name": "now"}
TOOLS = [{"type": "function", "function": function} for function in (FIND, NOW)]
