"""The formats in which models write calls and thoughts, each with its parser and its grammar.

A format is a file in this folder that sets `CALLS`, `THOUGHTS` or both. No list names them.
"""

import importlib
import pkgutil
from functools import cache
from typing import Any

from serve.text.dialects import plain, think
from serve.text.dialects.base import CallDialect, ThoughtDialect


def call_dialect(chat_template: str) -> CallDialect:
    return next((each for each in _dialects("CALLS") if each.shows_in(chat_template)), plain.CALLS)


def thought_dialect(chat_template: str) -> ThoughtDialect:
    found = (each for each in _dialects("THOUGHTS") if each.shows_in(chat_template))
    return next(found, think.THOUGHTS)


@cache
def _dialects(kind: str) -> list[Any]:
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    modules = map(importlib.import_module, names)
    found = [getattr(module, kind) for module in modules if hasattr(module, kind)]
    return sorted(found, key=lambda dialect: dialect.rank)
