"""Moves experts between the ranks of a stage, to even out the tokens that each one gets.

Every rank routes every token, so all count the same and plan the same moves without talking.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from serve.models.decoder import Decoder
from serve.models.layers.mixture import Mixture
from serve.models.loader import Loader
from serve.models.sharding import split
from serve.workers.ragged import Ints
from serve.workers.transfer import download

logger = logging.getLogger(__name__)

_TOLERANCE = 0.1  # of the mean load
_COUNT_EVERY = 32  # steps
_TOKENS_PER_EXPERT = 2_000  # to see before moving any; with fewer the differences are noise


def balance(load: Ints, owners: Ints, ranks: int) -> Ints:
    """Swap experts between ranks, which keeps their memory level, while a swap helps."""
    owners, mean = owners.copy(), load.sum() / ranks
    while abs((totals := np.bincount(owners, load, ranks)) - mean).max() > _TOLERANCE * mean:
        # Swapping experts i and j takes `moved` tokens from i's rank to j's. `gain` is half
        # of what that takes off the sum of the squares of the ranks' loads.
        moved, held = load[:, None] - load, totals[owners]
        gain = moved * (held[:, None] - held - moved)
        i, j = np.unravel_index(gain.argmax(), gain.shape)
        if gain[i, j] <= 0:
            break
        owners[[i, j]] = owners[[j, i]]
    return owners


class Balancer:
    """Counts the tokens that each expert gets, and reloads layers whose experts should move."""

    def __init__(self, decoder: Decoder, loader: Loader, can_reload: Callable[[], bool]) -> None:
        mesh, self._loader, self._can_reload = decoder.mesh, loader, can_reload
        self._decoder = decoder
        self._owners: dict[int, Ints] = {}  # by layer: each expert's rank
        for index, mixture in self._mixtures().items():
            count = mixture.spec.experts
            shares = [split(count, rank, mesh.size).count for rank in range(mesh.size)]
            self._owners[index] = np.repeat(np.arange(mesh.size), shares)
            self._replace(index, token_counts=torch.zeros_like(mixture.placement))
        self._recent = {index: np.zeros_like(owners) for index, owners in self._owners.items()}
        self._counts: Callable[[], list[Any]] | None = None
        self._steps = 0

    def step(self, before_moving: Callable[[], None]) -> list[list[int]]:
        """Now and then, move experts if need be, and return each layer's new counts."""
        self._steps += 1
        if self._steps % _COUNT_EVERY:
            return []
        # This copy began many steps ago, so reading it does not wait for the device.
        counts = dict(zip(self._recent, self._take_counts(), strict=False))
        for index, added in counts.items():
            self._recent[index] += added
        if moves := self._plan():
            before_moving()
            self._move(moves)
        return [counts.get(index, []) for index in range(len(self._decoder.layers))]

    def discard_counts(self) -> None:
        self._take_counts()
        self._counts = None

    def _take_counts(self) -> list[list[int]]:
        earlier = self._counts() if self._counts else []
        loads = [m.token_counts for m in self._mixtures().values() if m.token_counts is not None]
        self._counts = download([load.clone() for load in loads])
        for load in loads:
            load.zero_()
        return earlier

    def _plan(self) -> dict[int, Ints]:
        moves = {}
        for index, recent in self._recent.items():
            if recent.mean() >= _TOKENS_PER_EXPERT:
                owners = balance(recent, self._owners[index], self._decoder.mesh.size)
                recent.fill(0)
                if (owners != self._owners[index]).any():
                    moves[index] = owners
        return moves

    def _move(self, moves: dict[int, Ints]) -> None:
        """Experts come from the checkpoint again, so every rank must still be able to read it."""
        mesh, device = self._decoder.mesh, self._mixtures()[min(moves)].placement.device
        objections = torch.full((1, 1), float(not self._can_reload()), device=device)
        mesh.collectives.all_reduce(objections)
        if objections.item():
            logger.warning("Experts stay where they are, since the checkpoint's files changed.")
            return
        for index, owners in moves.items():
            held = np.flatnonzero(owners == mesh.rank).tolist()
            mixture = self._mixtures()[index]
            experts, placement = mixture.spec.load_experts(self._loader, mixture.layer, held)
            self._replace(index, experts=experts, placement=placement)
            self._owners[index] = owners

    def _mixtures(self) -> dict[int, Mixture]:
        parts = enumerate(layer.feed_forward for layer in self._decoder.layers)
        return {index: part for index, part in parts if isinstance(part, Mixture)}

    def _replace(self, index: int, **changes: Any) -> None:
        """In place, so that the old experts' memory is free before the next layer's is taken."""
        layers, mixture = self._decoder.layers, replace(self._mixtures()[index], **changes)
        layers[index] = replace(layers[index], feed_forward=mixture)
