"""A bound on how deep JSON may nest, so that nothing which walks it later can run out of stack."""

import numpy as np

from serve.errors import RequestError

MAX_NESTING = 64

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def check_nesting(data: bytes) -> None:
    """Takes UTF-8 that has not been parsed yet, and linear time whether or not it is valid."""
    if data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    steps = np.frombuffer(outside_strings.translate(_STEPS, _NOT_BRACKETS), np.int8)
    depth = steps.cumsum(dtype=np.int32).max(initial=0)
    if depth > MAX_NESTING:
        raise RequestError(f"The JSON nests {depth:,} levels deep but the limit is {MAX_NESTING}.")
