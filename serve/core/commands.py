"""What can be asked of a running engine besides requests."""

from dataclasses import dataclass

from serve.models.description import ModelDescription


@dataclass(frozen=True, slots=True)
class EngineState:
    """What an engine should be doing. One that is restarted is given the same."""

    model: ModelDescription
    paused: bool = False
    holds_cache: bool = True
    holds_weights: bool = True


@dataclass(frozen=True, slots=True)
class SetState:
    state: EngineState
    retract: bool = False  # whether running sequences give up their KV


@dataclass(frozen=True, slots=True)
class CheckUpdate:
    """Refuse these weights if they could not be loaded."""

    model: ModelDescription


@dataclass(frozen=True, slots=True)
class FlushCache:
    """Forget the cached KV, in every tier."""


@dataclass(frozen=True, slots=True)
class Shutdown:
    """Keep what should outlast the process. Nothing may follow."""


EngineCommand = SetState | CheckUpdate | FlushCache | Shutdown
