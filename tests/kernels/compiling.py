"""Runs a module with Triton's compiler, where this process has its interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OLDEST = Path(sys.prefix, "triton-3.6")  # `make install` puts it there
VERSIONS = ["installed", "3.6"]


def run_compiled(version, cache, module, *arguments):
    """Returns what it prints."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    environment["PYTHONWARNINGS"] = "error::UserWarning"  # a user would see them at start-up
    if version != "installed":
        if not OLDEST.exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{OLDEST} is missing")
        environment["PYTHONPATH"] = str(OLDEST)
    command = [sys.executable, "-m", f"tests.kernels.{module}", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
