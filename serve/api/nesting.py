"""Bounds on the structure of JSON, which are checked before it is parsed.

Depth is bounded so that nothing which walks it later can run out of stack. Arrays and objects are
counted because the parser can make millions of them without once letting go of the GIL.
"""

import json

import numpy as np

from serve.errors import RequestError

MAX_NESTING = 64
MAX_CONTAINERS = 100_000

_STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")  # +1, -1 and 0, as signed bytes
_OTHER_BYTES = bytes(set(range(256)) - set(b'[{]}"'))


def check_nesting(data: bytes) -> None:
    """Takes any encoding that `json.loads` does, and linear time whether or not it is valid."""
    if data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return
    # In UTF-16 or UTF-32, a byte of some other character can pass for a quote or a bracket.
    narrow = data.decode(json.detect_encoding(data), "replace").encode()
    unescaped = narrow.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(_STEPS, _OTHER_BYTES), np.int8)
    steps = marks[~np.logical_xor.accumulate(marks == 0)]  # those outside strings
    if (depth := steps.cumsum(dtype=np.int32).max(initial=0)) > MAX_NESTING:
        raise RequestError(f"The JSON nests {depth:,} levels deep but the limit is {MAX_NESTING}.")
    if (count := np.count_nonzero(steps == 1)) > MAX_CONTAINERS:
        raise RequestError(
            f"The JSON has {count:,} arrays and objects but the limit is {MAX_CONTAINERS:,}."
        )
