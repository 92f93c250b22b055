"""Rewrites a Lark grammar so that it matches its texts as they stand inside a JSON string.

Only the terminals change: wherever one matches a character that JSON escapes, it takes the escape.
"""

import json
import re
from contextlib import suppress

_ESCAPED = '"\\\n\r\t'
_UNESCAPED = r'[^"\\\x00-\x1f]'
# The imports that can match such a character.
_COMMON = {
    "LF": r'"\n"',
    "CR": r'"\r"',
    "NEWLINE": r"/(\r?\n)+/",
    "WS": r"/[ \t\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
    "ESCAPED_STRING": r'/"([^"\\\n]|\\.)*"/',
}
_IMPORT = re.compile(
    r"^%import[ \t]+common(?:\.(\w+)(?:[ \t]*->[ \t]*(\w+))?|[ \t]*\((.*)\))", re.M
)
_TERMINAL = re.compile(r'(?://|#).*|("(?:\\.|[^"\\\n])*")|/((?:\\.|[^/\\\n])+)/([a-z]*)')
_RULE = re.compile(
    rf"(?:{_TERMINAL.pattern})i?|%import.*|(?P<alias>->[ \t]*\w+|^[?!]+)|\b(?P<name>_?[a-z][\w-]*)",
    re.M,
)
_ATOM = re.compile(
    r"(\(\?[^:)>]*[:)>]|\{[\d,]*\}|[()|*+?^$])"  # structure, which stays
    r"|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]])*\]|\\[pPxu]\{[^}]*\}|\\x..|\\u....|\\.|."
)


def inside_json_string(lark: str) -> list[str]:
    """Grammars to try in turn, of which the last is any string.

    The lexer cannot give back a backslash that one terminal took and the next one needed. So the
    rules become one terminal, or if they recurse, stay only where no regex takes an escape.
    """
    plain = _IMPORT.sub(_definitions, lark)
    escaped = _TERMINAL.sub(_terminal, plain)
    regexes = [[found[2] for found in _TERMINAL.finditer(each)] for each in (plain, escaped)]
    one_terminal = "start: RULE_START\n" + _RULE.sub(_as_terminal, escaped)
    return [
        *[one_terminal] * ("%ignore" not in lark),
        *[escaped] * (regexes[0] == regexes[1]),
        rf'start: /({_UNESCAPED}|\\["\\nrt])*/',
    ]


def _as_terminal(found: re.Match[str]) -> str:
    if found["alias"]:
        return ""
    return f"RULE_{found['name'].upper()}" if found["name"] else found[0]


def _definitions(line: re.Match[str]) -> str:
    names = (
        {line[2] or line[1]: line[1]} if line[1] else {n: n for n in re.findall(r"\w+", line[3])}
    )
    return "\n".join(
        f"{alias}: {_COMMON[name]}" if name in _COMMON else f"%import common.{name} -> {alias}"
        for alias, name in names.items()
    )


def _terminal(found: re.Match[str]) -> str:
    string, regex, flags = found.groups()
    if string:
        text = json.loads(
            re.sub(r"\\x(..)|\\.", lambda m: f"\\u00{m[1]}" if m[1] else m[0], string)
        )
        return json.dumps(json.dumps(text, ensure_ascii=False)[1:-1], ensure_ascii=False)
    if not regex:  # a comment
        return found[0]
    dot_all = "s" in flags or "(?s" in regex
    return f"/{_ATOM.sub(lambda atom: _atom(atom, dot_all), regex)}/{flags}"


def _atom(atom: re.Match[str], dot_all: bool) -> str:
    escapes = []
    with suppress(re.error):  # Python lacks some of Rust's classes
        matched = re.findall(atom[0], _ESCAPED, re.S * dot_all) if not atom[1] else []
        escapes = [json.dumps(character)[1:-1].replace("\\", "\\\\") for character in matched]
    if not escapes:
        return atom[0]
    others = _UNESCAPED if atom[0] == "." else f"[{atom[0]}&&{_UNESCAPED}]"
    return f"(?:{'|'.join([others, *escapes])})"
