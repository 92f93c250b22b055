"""KV blocks and snapshots in a folder, a file each. docs/kv-cache.md gives the format."""

import logging
import os
import re
import zlib
from collections import OrderedDict
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from serve.errors import StartupError

logger = logging.getLogger(__name__)

_MAGIC = b"LSKV\x01\0\0\0"  # ends with the format's version
_HEADER_BYTES = len(_MAGIC) + 4
_OUR_FILES = re.compile(r"[0-9a-f]{32}-[0-9a-f]{64}\.(kv|partial)")


class DiskTier:
    """Keeps blocks in a folder, where they outlast the process.

    `identity` is all that decides a block's bytes, other than its tokens. The bound covers the
    blocks of other identities too, so those of old weights age out.
    """

    lasting = True

    def __init__(self, folder: Path, max_bytes: int, identity: str) -> None:
        self._folder, self.max_bytes = folder, max_bytes
        self._prefix = sha256(identity.encode()).hexdigest()[:32]
        self._sizes: OrderedDict[str, int] = OrderedDict()  # by file name, oldest first
        self._total = 0
        self._warned = False
        try:
            _make_private(folder)
            self._scan()
        except OSError as error:
            raise StartupError(f"kv_cache_dir cannot hold {folder}: {error.strerror}.") from None
        self._make_room(0)

    def __contains__(self, key: bytes) -> bool:
        return self._name(key) in self._sizes

    def get(self, key: bytes) -> bytes | None:
        if (name := self._name(key)) not in self._sizes:
            return None
        with suppress(OSError), (self._folder / name).open("rb") as file:
            header, contents = file.read(_HEADER_BYTES), file.read(self._sizes[name])
            if header == _header(name, contents):
                self._touch(name)
                return contents
        self._remove(name)
        return None

    def put(self, key: bytes, contents: bytes) -> None:
        name, size = self._name(key), _HEADER_BYTES + len(contents)
        if name in self._sizes:
            self._touch(name)
            return
        if size > self.max_bytes:
            return
        self._make_room(size)
        # There is no fsync: if the power fails, the checksum finds what was lost.
        partial = (self._folder / name).with_suffix(".partial")
        try:
            with open(partial, "wb", opener=_open_private) as file:
                file.writelines((_header(name, contents), contents))
            partial.rename(self._folder / name)
        except OSError as error:
            self._remove(partial.name)
            if not self._warned:
                logger.warning("KV blocks cannot be kept in %s: %s.", self._folder, error.strerror)
            self._warned = True
        else:
            self._sizes[name] = size
            self._total += size

    def clear(self) -> None:
        for name in [name for name in self._sizes if name.startswith(self._prefix)]:
            self._remove(name)

    def _name(self, key: bytes) -> str:
        return f"{self._prefix}-{key.hex()}.kv"

    def _scan(self) -> None:
        files = []
        for entry in os.scandir(self._folder):
            if not (_OUR_FILES.fullmatch(entry.name) and entry.is_file(follow_symlinks=False)):
                continue
            if entry.name.endswith(".partial"):
                self._remove(entry.name)
                continue
            with suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, entry.name, entry.stat().st_size))
        self._sizes.update((name, size) for _, name, size in sorted(files))
        self._total = sum(self._sizes.values())

    def _touch(self, name: str) -> None:
        self._sizes.move_to_end(name)
        with suppress(OSError):
            os.utime(self._folder / name)

    def _make_room(self, size: int) -> None:
        while self._total + size > self.max_bytes:
            self._remove(next(iter(self._sizes)))

    def _remove(self, name: str) -> None:
        self._total -= self._sizes.pop(name, 0)
        with suppress(OSError):
            (self._folder / name).unlink()


def _header(name: str, contents: bytes) -> bytes:
    """The checksum covers the name, so a whole file under the wrong one is a miss too."""
    return _MAGIC + zlib.crc32(contents, zlib.crc32(name.encode())).to_bytes(4, "little")


def _make_private(folder: Path) -> None:
    """KV gives away its prompt, and whoever can write it can change answers."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise StartupError(f"{folder} belongs to another user. Choose another kv_cache_dir.")
    folder.chmod(0o700)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
