"""Where a rank stands among those that run one model, and how it reaches them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from serve.kernels.protocol import Collectives


class Pipe(Protocol):
    """To the same rank of the neighbouring stages."""

    def receive(self, into: Tensor) -> None: ...

    def send(self, x: Tensor) -> None:
        """Waits only if buffers are full. `x` may be overwritten as soon as this returns."""


class Alone:
    """The collectives of a group of one, and the pipe of a model with one stage."""

    def all_reduce(self, x: Tensor) -> None:
        pass

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return x

    def receive(self, into: Tensor) -> None:
        pass

    def send(self, x: Tensor) -> None:
        pass


@dataclass(frozen=True, slots=True)
class Mesh:
    """One rank's place in a replica, and its links to the others."""

    rank: int = 0  # among the `size` ranks that split each layer of this stage
    size: int = 1
    stage: int = 0
    stages: int = 1
    collectives: Collectives = field(default_factory=Alone)
    pipe: Pipe = field(default_factory=Alone)
