"""The lines of a text file, however it was saved."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from serve.errors import StartupError

_PADDING = " \t\n\ufeff\x1a"  # joined files have a BOM in the middle, and DOS ends with Ctrl-Z


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number as an editor shows it.

    The file is read once, so it may be a pipe. Bytes that are not text become lone surrogates.
    """
    try:
        with path.open("rb") as file:
            head = file.peek(4096)
            encoding = json.detect_encoding(head[:4])
            wide = not encoding.startswith("utf-8")
            if "\0" in head.decode(encoding, "replace"):
                raise StartupError(f"{path} is not a text file. Unpack it, or export it as JSONL.")
            errors = "surrogatepass" if wide else "surrogateescape"
            with io.TextIOWrapper(file, encoding, errors) as text:
                for number, line in enumerate(text, 1):
                    if (stripped := line.strip(_PADDING)) and not stripped.isspace():
                        yield number, stripped
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not valid {error.encoding}: {error.reason}.") from None
