"""The formats in which models write calls and thoughts, each with its parser and its grammar.

A format is a file in this folder that holds a `CallDialect`, a `ThoughtDialect` or several. No list
names them.
"""

import importlib
import pkgutil
from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from serve.text.dialects.base import Dialect

D = TypeVar("D", bound=Dialect)


def dialects(kind: type[D]) -> list[D]:
    return [each for each in _all() if isinstance(each, kind)]


def shown_in(rendered: str, among: Sequence[D]) -> D | None:
    """The dialect with the most signs, of those that have them all in this text."""
    shown = (each for each in among if each.signs and all(s in rendered for s in each.signs))
    return max(shown, key=lambda each: len(each.signs), default=None)


@cache
def _all() -> list[Dialect]:
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, Dialect)))
