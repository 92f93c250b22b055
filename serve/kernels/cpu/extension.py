"""Finding the build of the C++ extension that suits this processor."""

import importlib
import os
import sys
from importlib import metadata
from typing import TYPE_CHECKING, cast

from serve.errors import StartupError

if TYPE_CHECKING:
    from serve.kernels.cpu.native import Extension


class MissingExtensionError(ImportError):
    """The C++ kernels were not built, or their build does not load."""


def instruction_sets() -> list[str]:
    """Those that this processor runs, best first."""
    return _import("portable").instruction_sets()


def load_extension(instruction_set: str | None) -> "Extension":
    available = instruction_sets()
    name = instruction_set or os.environ.get("LOCKSTEP_CPU_ISA") or available[0]
    if name not in available:
        raise StartupError(
            f"LOCKSTEP_CPU_ISA is {name!r}, but this processor runs {', '.join(available)}."
        )
    return _import(name)


def _import(name: str) -> "Extension":
    package = sys.modules["serve.kernels.cpu"]
    # Python started in a checkout imports its sources, while the builds are where pip put them.
    for installed in metadata.distributions(name="lockstep-serve"):
        if (folder := str(installed.locate_file("serve/kernels/cpu"))) not in package.__path__:
            package.__path__.append(folder)
    try:
        return cast("Extension", importlib.import_module(f"{package.__name__}._{name}"))
    except ImportError as error:
        raise MissingExtensionError(
            f"The C++ kernels did not load ({error}). Install Lockstep with pip to build them."
        ) from error
