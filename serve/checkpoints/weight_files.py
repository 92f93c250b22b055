"""Which files a model's weights come from, and whether they have changed since."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Self

_SAMPLES, _SAMPLE_BYTES = 64, 4096


@dataclass(frozen=True, slots=True)
class WeightFiles:
    """The files that hold one version of a model's weights."""

    files: tuple[str, ...]  # with no patches either, the weights are dummies
    patches: tuple[str, ...]  # see `Checkpoint`
    stamp: str  # tells these contents from others, without reading them all

    @classmethod
    def of(cls, files: Iterable[str | Path], patches: Iterable[str | Path] = ()) -> Self:
        names = tuple(map(os.path.abspath, files)), tuple(map(os.path.abspath, patches))
        return cls(*names, _stamp(names[0] + names[1]))

    @property
    def unchanged(self) -> bool:
        return self.stamp == _stamp(self.files + self.patches)

    def watch(self) -> Callable[[], bool]:
        """Tells whether this machine's copy of the files is still as it is now."""
        here = self.of(self.files, self.patches)
        return lambda: here.unchanged


def _stamp(names: tuple[str, ...]) -> str:
    """Samples count too, because images and archives give different files the same time."""
    digest = sha256()
    for name in names:
        try:
            with open(name, "rb", buffering=0) as file:
                stat = os.fstat(file.fileno())
                digest.update(f"{stat.st_size} {stat.st_mtime_ns}".encode())
                for sample in range(_SAMPLES):
                    file.seek(stat.st_size * sample // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
        except OSError:
            digest.update(b"unreadable")
    return digest.hexdigest()
