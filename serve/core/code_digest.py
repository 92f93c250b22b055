"""Moved."""

from serve.workers.code_digest import code_digest, library_versions

__all__ = ["code_digest", "library_versions"]
