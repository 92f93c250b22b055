"""Reads and checks a GGUF file's header: its metadata, and where its tensors are.

The `gguf` package's own reader makes NumPy arrays of every string, which takes many seconds for a
large vocabulary. It also trusts the file's counts, and needs the whole file on disk.
"""

import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeAlias, TypeVar, cast

from serve.errors import StartupError, explained

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType

Value: TypeAlias = "int | float | bool | str | list[int] | list[float] | Strings"
Scalar = TypeVar("Scalar", int, float, bool, str)

_MAGIC = b"GGUF"
_LENGTH = struct.Struct("<Q")
# Far above any real header's, and low enough that a damaged count costs little.
_MAX_BYTES, _MAX_ITEMS, _MAX_DIMENSIONS = 2**27, 2**23, 4
_READ_AHEAD = 2**20
# struct's code for each `gguf.GGUFValueType`. Strings and arrays have none.
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
# What other files start with, when they are mistaken for GGUF.
_LOOKALIKES = {
    (b"<!doctype", b"<html", b"<?xml"): "a web page. Download it from the link to the raw file",
    (b"version https://git-lfs",): "a Git LFS pointer. Run `git lfs pull` to get the file itself",
    (b"lmgg", b"fmgg", b"tjgg", b"algg"): "in the older GGML format. Use a GGUF of the model",
    (b"pk\x03\x04",): "a zip archive or a PyTorch file",
}


@dataclass(frozen=True, slots=True)
class Part:
    """The bytes of one file, on disk or on the hub."""

    name: str
    size: int
    read: Callable[[int, int], bytes]  # from an offset, so many bytes

    @classmethod
    def on_disk(cls, path: os.PathLike[str]) -> Self:
        def read(offset: int, count: int) -> bytes:
            with explained(f"Cannot read {path}"), open(path, "rb") as file:
                file.seek(offset)
                return file.read(count)

        with explained(f"Cannot read {path}"):
            return cls(str(path), os.stat(path).st_size, read)


@dataclass(frozen=True, slots=True)
class Strings:
    """An array of strings. It is decoded only on use, since most readers need no vocabulary."""

    count: int
    encoded: bytes

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        end = 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(self.encoded, end)[0]
            yield self.encoded[start:end].decode(errors="replace")


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    type: "GGMLQuantizationType"
    shape: tuple[int, ...]  # as torch has it, which is the reverse of the file's order
    part: int  # which file of a split model holds it
    offset: int  # in bytes, from the start of that file
    size: int  # in bytes


@dataclass(frozen=True, slots=True)
class Header:
    """What a GGUF model says of itself. A split model has its first part's metadata."""

    parts: Sequence[Part]
    metadata: Mapping[str, Value]
    tensors: Mapping[str, TensorInfo]

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    def get(self, key: str, kind: type[Scalar], default: Scalar | None = None) -> Scalar:
        """One value of the metadata, which must be there unless it has a default."""
        value = self.metadata.get(key, default)
        if value is None:
            raise StartupError(f"{self.name} lacks {key} in its metadata.")
        if not _is(value, kind):
            raise StartupError(f"In {self.name}, {key} should be of type {kind.__name__}.")
        return kind(cast(Scalar, value))

    def array(self, key: str, kind: type[Scalar]) -> list[Scalar]:
        """An array of the metadata. One that is not there is empty."""
        items = self.metadata.get(key, [])
        if not isinstance(items, list | Strings) or not _is(next(iter(items), kind()), kind):
            raise StartupError(f"In {self.name}, {key} should be an array of {kind.__name__}.")
        return cast(list[Scalar], list(items))

    def read(self, tensor: TensorInfo) -> bytes:
        return self.parts[tensor.part].read(tensor.offset, tensor.size)


def is_gguf(path: os.PathLike[str]) -> bool:
    return Part.on_disk(path).read(0, len(_MAGIC)) == _MAGIC


def read_header(files: Sequence[os.PathLike[str] | Part]) -> Header:
    """The header of the model in `files`: one file, or all the parts of a split one, in order."""
    parts = [file if isinstance(file, Part) else Part.on_disk(file) for file in files]
    headers = [_Parser(part, index).parse() for index, part in enumerate(parts)]
    for index, header in enumerate(headers):
        number, count = header.get("split.no", int, 0), header.get("split.count", int, 1) or 1
        if (number, count) != (index, len(parts)):
            raise StartupError(
                f"{header.name} is part {number + 1} of {count} of a model. Keep the parts "
                f"together, with names that end as in -{number + 1:05}-of-{count:05}.gguf."
            )
    tensors = {name: info for header in headers for name, info in header.tensors.items()}
    listed = sum(len(header.tensors) for header in headers)
    if not len(tensors) == listed == headers[0].get("split.tensors.count", int, listed):
        raise StartupError(f"The parts of {parts[0].name} are not all from the same model.")
    return Header(parts, headers[0].metadata, tensors)


def _is(value: object, kind: type) -> bool:
    """Writers differ in whether a whole number or a flag is an integer."""
    return isinstance(value, kind) or (kind is not str and isinstance(value, int))


class _Parser:
    """Reads one file's header from its start, fetching little more than the header."""

    def __init__(self, part: Part, index: int) -> None:
        self._part, self._index = part, index
        self._data = bytearray()
        self._position = self._items = 0

    def parse(self) -> Header:
        self._check_format()
        tensor_count, entry_count = self._count(weight=32), self._count(weight=32)
        metadata = {self._string(): self._value() for _ in range(entry_count)}
        alignment = Header([self._part], metadata, {}).get("general.alignment", int, 32)
        if alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"its alignment is {alignment}")
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        start = self._position + -self._position % alignment
        tensors = {entry[0]: self._tensor(*entry, start) for entry in entries}
        if len(metadata) < entry_count or len(tensors) < tensor_count:
            raise self._damaged("it gives one name twice")
        self._require(max((tensor.offset + tensor.size for tensor in tensors.values()), default=0))
        return Header([self._part], metadata, tensors)

    def _check_format(self) -> None:
        name, start = self._part.name, self._part.read(0, min(self._part.size, 64))
        if not start.startswith(_MAGIC):
            raise StartupError(f"{name} is {_identify(start)}.")
        self._take(len(_MAGIC))
        version = self._number("I")
        if version and not version & 0xFFFF:
            raise StartupError(f"{name} is big-endian. Use the model's ordinary GGUF file.")
        if version not in (2, 3):
            raise StartupError(f"{name} has GGUF version {version}, and only 2 and 3 are read.")

    def _value(self) -> Value:
        if (kind := self._number("I")) != _ARRAY:
            return self._string() if kind == _STRING else self._number(self._code(kind))
        kind, count = self._number("I"), self._count()
        return self._strings(count) if kind == _STRING else self._numbers(self._code(kind), count)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._damaged(f"a value has the unknown type {kind}")
        return _NUMBERS[kind]

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, dimensions = self._string(), self._number("I")
        if dimensions > _MAX_DIMENSIONS:
            raise self._damaged(f"a tensor has {dimensions:,} dimensions")
        shape = tuple(reversed(self._numbers("Q", dimensions)))
        return name, shape, self._number("I"), self._number("Q")

    def _tensor(
        self, name: str, shape: tuple[int, ...], code: int, offset: int, start: int
    ) -> TensorInfo:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        if code not in GGML_QUANT_SIZES:
            raise StartupError(
                f"In {self._part.name}, the tensor {name[:80]!r} has the unknown type {code}. "
                "Use another quantization of the model, such as Q4_K_M."
            )
        kind = GGMLQuantizationType(code)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if (shape[-1] if shape else 1) % block:
            raise self._damaged(f"the rows of {name[:80]!r} are not whole blocks of {kind.name}")
        size = math.prod(shape) // block * block_bytes
        return TensorInfo(name, kind, shape, self._index, start + offset, size)

    def _count(self, weight: int = 1) -> int:
        """The length of a list, each of whose items costs as much to hold as `weight` numbers."""
        count = self._number("Q")
        self._items += count * weight
        if self._items > _MAX_ITEMS:
            raise self._damaged(f"it claims a list of {count:,} items")
        return count

    def _strings(self, count: int) -> Strings:
        start = end = self._position
        data, length = self._data, _LENGTH.unpack_from
        for _ in range(count):  # the one hot loop, so it calls as little as it can
            if end + 8 > len(data):
                self._fetch(end + 8)
            end += 8 + length(data, end)[0]
        return Strings(count, self._take(end - start))

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> int:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> list[int]:
        layout = f"<{count}{code}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _take(self, count: int) -> bytes:
        start, self._position = self._position, self._position + count
        if self._position > len(self._data):
            self._fetch(self._position)
        return bytes(self._data[start : self._position])

    def _fetch(self, end: int) -> None:
        if end > _MAX_BYTES:
            raise self._damaged(f"it claims a header of {end:,} bytes")
        self._require(end)
        held = len(self._data)
        wanted = min(max(end, 2 * held, _READ_AHEAD), self._part.size)
        self._data += self._part.read(held, wanted - held)
        if len(self._data) < end:
            raise self._damaged("it shrank while it was read")

    def _require(self, size: int) -> None:
        if size > self._part.size:
            raise StartupError(
                f"{self._part.name} is truncated: it has {self._part.size:,} bytes and needs at "
                f"least {size:,}. Download it again."
            )

    def _damaged(self, reason: str) -> StartupError:
        return StartupError(f"{self._part.name} is damaged: {reason}. Download it again.")


def _identify(start: bytes) -> str:
    """What a file that is not GGUF is, from its first bytes."""
    if not start:
        return "empty. Download it again"
    for prefixes, kind in _LOOKALIKES.items():
        if start.lstrip().lower().startswith(prefixes):
            return f"not a GGUF file, but {kind}"
    if start[8:10] == b'{"':
        return "not a GGUF file, but safetensors. Give the folder that holds it and its config.json"
    return "not a GGUF file. Give one that is, or a model folder in the transformers format"
