"""The process in which grammars are tried. It is run as a script and imports only llguidance.

Its first line of input is the vocabulary. Each later line is a grammar, which gets a line back.
"""

import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

# Enough for any indentation, but a model cannot pad its JSON for ever.
_WHITESPACE = r"[ ]|\n{1,2}[ \t]{0,40}"
# Far less than a thread of the engine has, so what overflows there overflows here first.
_STACK_BYTES = 1 << 20


def _translate(lark: str, parts: list[Any]) -> str:
    grammars: list[dict[str, Any]] = [{"lark_grammar": lark}]
    for name, kind, text in parts:
        if kind == "json" or kind == "lenient_json":
            loose = kind == "lenient_json"
            part = LLMatcher.grammar_from_json_schema(
                text, {"whitespace_pattern": _WHITESPACE, "lenient": loose, "coerce_one_of": loose}
            )
        else:
            part = grammar_from(kind, text)
        is_lark = not part.startswith("{")
        grammar = {"lark_grammar": part} if is_lark else json.loads(part)["grammars"][0]
        grammars.append(grammar | {"name": name})
    return json.dumps({"grammars": grammars})


def _try(tokenizer: LLTokenizer, lark: str, parts: list[Any]) -> dict[str, str]:
    try:
        grammar = _translate(lark, parts)
    except ValueError as error:
        return {"error": str(error)}
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if matcher.get_error().startswith("NoExtension"):
        return {"error": "no text satisfies it"}
    return {"error": matcher.get_error()} if matcher.is_error() else {"grammar": grammar}


def _main(cpu_seconds: float) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    tokenizer = LLTokenizer(*json.loads(input()))
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin:
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
            verdict = thread.submit(_try, tokenizer, *json.loads(line)).result()
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    _main(float(sys.argv[1]))
