"""Checks and translates grammars at admission.

llguidance cannot be interrupted, and a long enough chain of rules overflows its stack. So each
new grammar is tried in a process that can be lost, before it goes anywhere near the engine.
"""

import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple, Self

from serve.errors import EngineError, RequestError
from serve.models.description import ModelDescription
from serve.sampling_params import StructuredOutputsParams
from serve.text.grammar import read_vocabulary

CPU_SECONDS = 3.0
_MAX_TRIALS = 4  # at once


class Part(NamedTuple):
    """A user's own grammar, which keeps its own names and `$ref`s."""

    name: str
    kind: Literal["json", "lenient_json", "regex", "choice", "grammar"]
    text: str


@dataclass(frozen=True, slots=True)
class Grammar:
    start: str  # a Lark expression, over the rules and the parts (as @name)
    rules: tuple[str, ...] = ()
    parts: tuple[Part, ...] = ()

    @classmethod
    def of(cls, wanted: StructuredOutputsParams) -> Self:
        if wanted.regex is not None:
            part = Part("answer", "regex", wanted.regex)
        elif wanted.choice is not None:
            part = Part("answer", "choice", json.dumps(wanted.choice, ensure_ascii=False))
        elif wanted.grammar is not None:
            part = Part("answer", "grammar", wanted.grammar)
        else:
            part = Part(
                "answer", "json", '{"type": "object"}' if wanted.json_object else str(wanted.json)
            )
        return cls("@answer", parts=(part,))


class GrammarCompiler:
    def __init__(self, model: ModelDescription) -> None:
        self._model = model
        self._idle: list[_Trials] = []  # one at most, since each holds the whole vocabulary
        self._turns = threading.Semaphore(_MAX_TRIALS)
        self.compile = lru_cache(maxsize=64)(self._compile)

    def close(self) -> None:
        self._idle.clear()

    def _compile(self, grammar: Grammar) -> str:
        """What `Grammars` takes, or a RequestError."""
        with self._turns:
            trials = self._take_trials()
            verdict = trials.run(grammar)
            if trials.alive:
                self._idle[:] = [trials]
        if "error" in verdict:
            reason = textwrap.shorten(verdict["error"][:2000], 500)
            raise RequestError(f"The schema or grammar cannot be used: {reason}")
        return verdict["grammar"]

    def _take_trials(self) -> "_Trials":
        with suppress(IndexError):
            if (trials := self._idle.pop()).alive:
                return trials
        return _Trials(self._model)


class _Trials:
    """A process that lasts until it is dropped, or a grammar ends it."""

    def __init__(self, model: ModelDescription) -> None:
        vocabulary = read_vocabulary(model)
        script = Path(__file__).with_name("grammar_trial.py")
        self._process = subprocess.Popen(
            [sys.executable, "-P", script, str(CPU_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        weakref.finalize(self, _end, self._process)
        self._send(vocabulary)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, grammar: Grammar) -> dict[str, str]:
        assert self._process.stdout
        self._send(["\n".join([f"start: {grammar.start}", *grammar.rules]), grammar.parts])
        if line := self._process.stdout.readline():
            return json.loads(line)
        code = self._process.wait()
        if code > 0:
            raise EngineError("llguidance could not start for this model. The log has the cause.")
        if code == -signal.SIGPROF:
            return {"error": f"compiling it takes over {CPU_SECONDS:g} seconds. Simplify it."}
        return {"error": "it is too large or too deeply nested to compile. Simplify it."}

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # reported when no verdict comes
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
