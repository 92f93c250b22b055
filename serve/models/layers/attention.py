"""Softmax attention over a paged KV cache, with grouped queries and RoPE."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from serve.models.rope import Rope
from serve.models.sharding import Projection, Share, split
from serve.models.spec import CacheNeed, MixerSpec, RankLimit

if TYPE_CHECKING:
    from torch import Tensor

    from serve.kernels.protocol import Batch, Collectives, Kernels, LayerCache, Linear, QKNorm
    from serve.models.loader import Loader


@dataclass(frozen=True, slots=True)
class QKNormSpec:
    """An RMS norm of queries and one of keys, before they are rotated."""

    epsilon: float
    per_head: bool = True  # or else over all of a token's heads at once


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    """One layer's attention. Ranks divide its heads."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope
    qk_norm: QKNormSpec | None
    qkv_bias: bool
    output_bias: bool
    window: int | None
    pinned: int = 0  # first positions that stay in view whatever the window
    kind: str = "attention"

    def num_weights(self, hidden_size: int) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_size * hidden_size

    def rank_limit(self, expert_parallel: bool) -> RankLimit:
        return RankLimit(self.heads, "attention heads")

    def cache_need(self, rank: int, ranks: int) -> CacheNeed:
        _, kv_heads = self._split_heads(rank, ranks)
        return CacheNeed(kv_heads.count, self.head_size, self.window, self.pinned)

    def windowed(self, window: int, pinned: int) -> Self:
        return replace(self, window=min(self.window or window, window), pinned=pinned)

    def load(self, loader: Loader, layer: str) -> Attention:
        prefix, mesh, hidden = f"{layer}.self_attn", loader.mesh, loader.hidden
        q, kv = (heads.times(self.head_size) for heads in self._split_heads(mesh.rank, mesh.size))
        qk_norm = None
        if norm := self.qk_norm:
            sizes = (self.head_size, self.head_size) if norm.per_head else (q.size, kv.size)
            qk_norm = loader.qk_norm(prefix, *sizes, norm.epsilon)
        qkv = Projection(prefix, {"q_proj": q, "k_proj": kv, "v_proj": kv}, hidden, "qkv_proj")
        return Attention(
            spec=self,
            qkv=loader.linear(qkv, bias=self.qkv_bias),
            qk_norm=qk_norm,
            output=loader.linear(Projection(prefix, {"o_proj": hidden}, q), bias=self.output_bias),
            rope=loader.rope_table(self.rope),
            collectives=mesh.collectives if q.count < q.size else None,
        )

    def _split_heads(self, rank: int, ranks: int) -> tuple[Share, Share]:
        """A rank's query heads, and the KV heads that they read."""
        group = self.heads // self.kv_heads
        if self.qk_norm and not self.qk_norm.per_head:  # so every rank must compute all heads
            rank, ranks = 0, 1
        if ranks <= self.kv_heads:
            kv = split(self.kv_heads, rank, ranks)
            return kv.times(group), kv
        # Several ranks hold the same KV head, and divide its query heads.
        holders = [split(ranks, head, self.kv_heads) for head in range(self.kv_heads)]
        head = next(head for head, each in enumerate(holders) if rank < each.stop)
        part = split(group, rank - holders[head].start, holders[head].count)
        queries = Share(self.heads, head * group + part.start, head * group + part.stop)
        return queries, Share(self.kv_heads, head, head + 1)


@dataclass(frozen=True, slots=True)
class Attention:
    """A rank's heads of one layer's attention."""

    spec: AttentionSpec
    qkv: Linear
    qk_norm: QKNorm | None
    output: Linear
    rope: Tensor  # [rows, rotary size]
    collectives: Collectives | None  # None if this rank has every head

    def store(self, kernels: Kernels, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        """Cache the keys and values, and return the queries."""
        qkv = kernels.linear(x, self.qkv)
        return kernels.rope_and_store(qkv, self.qk_norm, self.rope, cache, batch)

    def mix(self, kernels: Kernels, queries: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        spec = self.spec
        mixed = kernels.attention(queries, cache, batch, spec.scale, spec.window, spec.pinned)
        out = kernels.linear(mixed, self.output)
        if self.collectives is not None:
            self.collectives.all_reduce(out)
        return out
