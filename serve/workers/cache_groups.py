"""Divides a model's layers into cache groups, so that one pool of equal blocks serves them all.

A block holds the KV of one group's layers, whichever group has it at the time. So the nth layers of
all groups share one cache, and groups should be of one size: five windowed layers to each full one
make six groups.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from serve.models.sharding import stage_layers
from serve.models.spec import CacheNeed, ModelSpec

_TOLERANCE = 1.15  # each group costs host time, so fewer are worth this many times the memory


class CacheId(NamedTuple):
    """Names one of a rank's caches, which at most one layer of each group uses."""

    kv_heads: int
    head_size: int
    number: int  # among the caches of this shape


def group_layers(spec: ModelSpec, stages: int) -> list[int]:
    """The group of each layer of the whole model. Every rank finds the same."""
    needs, parts = spec.cache_needs(), stage_layers(spec, stages)

    def cost(groups: list[int]) -> int:
        """The memory of a recent token times that of an old one, on the stage that needs most."""
        layers = list(zip(needs, groups, strict=True))
        cache_ids = [set(assign_caches([layers[index] for index in part])) for part in parts]
        block = max(sum(map(_width, each)) for each in cache_ids)
        full = {group for need, group in layers if not need.window} or set(groups)
        return (block * len(set(groups))) * (block * len(full))

    sizes = {
        n * _width(need) for need, count in Counter(needs).items() for n in range(1, count + 1)
    }
    choices = [_split(needs, size) for size in sorted(sizes, reverse=True)]  # fewest groups first
    least = min(map(cost, choices))
    return next(groups for groups in choices if cost(groups) <= _TOLERANCE * least)


def group_windows(spec: ModelSpec, stages: int) -> tuple[int | None, ...]:
    needs = dict(zip(group_layers(spec, stages), spec.cache_needs(), strict=True))
    return tuple(needs[group].window for group in sorted(needs))


def assign_caches(layers: Sequence[tuple[CacheNeed, int]]) -> list[CacheId]:
    """The cache of each layer of a stage, given its need and its group."""
    taken: Counter[int] = Counter()
    cache_ids = []
    for need, group in layers:
        cache_ids.append(CacheId(need.kv_heads, need.head_size, taken[group]))
        taken[group] += 1
    return cache_ids


def _split(needs: Sequence[CacheNeed], size: int) -> list[int]:
    """Into groups of about `size`, in rotation, so that each stage has an even share of each."""
    groups: dict[int, int] = {}
    for kind in dict.fromkeys(needs):
        layers = [index for index, need in enumerate(needs) if need == kind]
        first, count = len(set(groups.values())), -(-len(layers) // max(1, size // _width(kind)))
        groups |= {layer: first + turn % count for turn, layer in enumerate(layers)}
    return [groups[index] for index in range(len(needs))]


def _width(shape: CacheNeed | CacheId) -> int:
    return shape.kv_heads * shape.head_size
