"""What a supervisor and its ranks tell each other, besides controls. Rank 0 leads its replica."""

from dataclasses import dataclass, field

from serve.cluster.channel import Address
from serve.config import Config
from serve.core.commands import EngineState
from serve.engine.requests import Capacity, Request, Update
from serve.engine.stats import Stats
from serve.workers.protocol import Footprint


@dataclass(frozen=True, slots=True)
class Place:
    """Where a rank runs."""

    gpu: int  # among those that its process can see
    index: int  # among the ranks on its machine
    neighbours: int  # how many those are
    max_threads: int | None = None


@dataclass(frozen=True, slots=True)
class Start:
    config: Config
    state: EngineState
    streaming: bool
    replica: int
    footprint: Footprint | None  # after a restart, as before: accepted requests must still fit
    rank: int = 0
    place: Place = field(default_factory=lambda: Place(0, 0, 1))


@dataclass(frozen=True, slots=True)
class Meet:
    """From a leader to the other ranks, by way of the supervisor."""

    address: Address
    store_port: int


@dataclass(frozen=True, slots=True)
class Work:
    add: list[Request] = field(default_factory=list)
    abort: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Ready:
    capacity: Capacity
    footprint: Footprint


@dataclass(frozen=True, slots=True)
class Progress:
    updates: list[Update]
    stats: Stats


@dataclass(frozen=True, slots=True)
class Done:
    """The answer to a control."""

    refusal: str = ""


@dataclass(frozen=True, slots=True)
class Beat:
    pass


@dataclass(frozen=True, slots=True)
class Lost:
    """A replica can go no further."""

    cause: str
