"""Types for argparse that say what a flag wanted, if they refuse its value."""

import argparse
from collections.abc import Callable
from typing import Any


def checked(
    parse: Callable[[str], Any], valid: Callable[[Any], object], wanted: str
) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if valid(value := parse(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return convert


COUNT = checked(int, lambda n: n > 0, "a positive integer")
