"""Sends requests to another process without repeating what they share.

Both ends of a connection remember the last request that was put in each of some numbered slots.
A field that is the very object which one of those has travels as that slot's number. So the
samples of a prompt share one prompt, one set of parameters and one grammar in every process.
"""

from dataclasses import dataclass, replace
from typing import Any

from serve.engine.requests import Request
from serve.sampling_params import SamplingParams

# The fields that may be large, and what stands in for each one that is left out.
_BLANKS: dict[str, Any] = {
    "prompt": [],
    "params": SamplingParams(),
    "stop_token_ids": frozenset(),
    "grammar": None,
}


@dataclass(frozen=True, slots=True)
class PackedRequest:
    """A request without the fields that the other end has already."""

    request: Request
    shared: dict[str, int]  # for each field that was left out, the slot of a request that has it


class RequestCodec:
    """One end of a connection. The other must unpack all that this one packs, in the same order."""

    def __init__(self) -> None:
        self._slots: dict[int, Request] = {}

    def pack(self, request: Request, slot: int = 0) -> PackedRequest:
        shared = {}
        for name in _BLANKS:
            value = getattr(request, name)
            for other_slot, other in self._slots.items():
                if getattr(other, name) is value:
                    shared[name] = other_slot
                    break
        self._slots[slot] = request
        return PackedRequest(replace(request, **{name: _BLANKS[name] for name in shared}), shared)

    def unpack(self, packed: PackedRequest, slot: int = 0) -> Request:
        shared = {name: getattr(self._slots[other], name) for name, other in packed.shared.items()}
        self._slots[slot] = replace(packed.request, **shared)
        return self._slots[slot]
