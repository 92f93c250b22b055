"""Tells one build of the server from another, for whatever depends on its exact arithmetic."""

from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from importlib import metadata
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


@cache
def code_digest() -> str:
    """A hash of our source, our compiled kernels and the versions of the libraries that compute.

    It takes all of the package, so that no change of arithmetic needs anyone to remember it.
    """
    # In a checkout, the compiled kernels are where pip put them.
    installed = [
        each.locate_file("serve") for each in metadata.distributions(name="lockstep-serve")
    ]
    files = {
        path
        for root in (_PACKAGE, *installed)
        for pattern in ("*.py", "*.so")
        for path in Path(str(root)).rglob(pattern)
    }
    hashes = sorted({sha256(path.read_bytes()).digest() for path in files})
    versions = library_versions(("torch", "triton", "numpy"))
    return sha256(repr((hashes, versions)).encode()).hexdigest()


def library_versions(names: Iterable[str]) -> list[str]:
    """Of those that are installed."""
    found = ((name, each) for name in names for each in metadata.distributions(name=name))
    return sorted({f"{name} {each.version}" for name, each in found})
