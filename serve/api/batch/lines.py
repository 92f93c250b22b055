"""The lines of a text file, however it was saved."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path

from serve.errors import explained

_PADDING = " \t\n\ufeff\x1a"  # joined files have a BOM in the middle, and DOS ends with Ctrl-Z

# Unlike U+FFFD, a lone surrogate is in no valid text, so a damaged line can be told from the rest.
_MARK_DAMAGE = "lockstep-mark-damage"
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udc80", error.end))


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number as an editor shows it.

    The file is read once, so it may be a pipe. Bytes that are not text become lone surrogates.
    """
    with (
        explained(f"Cannot read {path}"),
        path.open("rb") as file,
        io.TextIOWrapper(file, json.detect_encoding(file.peek()), _MARK_DAMAGE) as text,
    ):
        for number, line in enumerate(text, 1):
            if (stripped := line.strip(_PADDING)) and not stripped.isspace():
                yield number, stripped
