"""Where the server and its client find their API keys."""

import os
import re
from collections.abc import Sequence

from serve.errors import StartupError

# vLLM's is read too, or changing the command would quietly open a server that was closed.
KEY_VARIABLES = ("LOCKSTEP_API_KEY", "VLLM_API_KEY")


def api_keys(given: Sequence[str] | None) -> list[str]:
    """Those of the command line, or else the environment's."""
    if given:
        return [_checked(key, "--api-key") for key in given]
    name = next((name for name in KEY_VARIABLES if name in os.environ), None)
    return [_checked(os.environ[name], name)] if name else []


def _checked(key: str, source: str) -> str:
    key = key.strip()  # a key from a file ends in a newline
    if not key:  # most likely a secret that failed to load
        raise StartupError(f"{source} is empty. Give a key, or leave it out to use none.")
    if not re.fullmatch(r"[ -~]+", key):
        raise StartupError(f"{source} must be printable ASCII, since it travels in a header.")
    return key
