"""What can be asked of a running engine besides requests."""

from dataclasses import dataclass

from serve.checkpoints.adapters import Adapter
from serve.models.description import ModelDescription


@dataclass(frozen=True, slots=True)
class EngineState:
    """The weights that an engine should serve, and whether it runs. A restart is given the same."""

    model: ModelDescription
    paused: bool = False
    holds_cache: bool = True
    holds_weights: bool = True


@dataclass(frozen=True, slots=True)
class SetState:
    """Load, free, pause or resume whatever differs from `state`."""

    state: EngineState
    retract: bool = False  # whether running sequences give up their KV


@dataclass(frozen=True, slots=True)
class CheckUpdate:
    """Refuse these weights if they could not be loaded."""

    model: ModelDescription


@dataclass(frozen=True, slots=True)
class CheckAdapter:
    """Refuse this adapter if it does not fit the model."""

    adapter: Adapter


@dataclass(frozen=True, slots=True)
class FlushCache:
    """Forget the cached KV, in every tier."""


@dataclass(frozen=True, slots=True)
class Shutdown:
    """Save the KV that should outlast the process. No command may follow."""


EngineCommand = SetState | CheckUpdate | CheckAdapter | FlushCache | Shutdown
