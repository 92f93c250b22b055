"""A model's shape and arithmetic, in the same terms for every family."""

from dataclasses import dataclass, replace
from typing import Literal

from serve.models.rope import Rope


@dataclass(frozen=True, slots=True)
class CacheNeed:
    """What one layer keeps of a sequence on one rank: keys and values, for the tokens in view."""

    kv_heads: int
    head_size: int
    window: int | None  # None if it sees every earlier token
    pinned: int  # first positions that stay in view whatever the window


@dataclass(frozen=True, slots=True)
class MixtureSpec:
    experts: int
    top_k: int
    inner_size: int
    renormalize: bool  # a softmax over the chosen experts, not over all of them
    shared_size: int  # of an expert that every token passes through; 0 for none


@dataclass(frozen=True, slots=True)
class LayerSpec:
    window: int | None
    mixture: MixtureSpec | None  # None for a dense feed-forward


@dataclass(frozen=True, slots=True)
class Multipliers:
    embedding: float
    attention: float
    residual: float
    logits: float


@dataclass(frozen=True, slots=True)
class ModelSpec:
    family: str  # a key of FAMILIES
    vocab_size: int
    hidden_size: int
    inner_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerSpec, ...]
    context_length: int
    norm_epsilon: float
    qk_norm: Literal["head", "row"] | None
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    multipliers: Multipliers
    rope: Rope
    dtype: str  # as the config states it
    pinned: int = 0  # first positions that stay in view whatever the window

    @property
    def window(self) -> int | None:
        """The furthest that any layer looks back."""
        windows = [layer.window for layer in self.layers if layer.window]
        return max(windows) if len(windows) == len(self.layers) else None

    def cache_needs(self, rank: int = 0, ranks: int = 1) -> list[CacheNeed]:
        """Of every layer, on one of the `ranks` that split it."""
        from serve.models.sharding import split_heads

        kv_heads = split_heads(self, rank, ranks)[1].count
        return [
            CacheNeed(kv_heads, self.head_size, layer.window, self.pinned) for layer in self.layers
        ]

    def windowed(self, window: int, pinned: int) -> "ModelSpec":
        layers = (replace(each, window=min(each.window or window, window)) for each in self.layers)
        return replace(self, layers=tuple(layers), pinned=pinned)

    @property
    def num_weights(self) -> int:
        """In all of its matrices."""
        widths = [self.vocab_size] * (1 if self.tied_embeddings else 2)
        for layer in self.layers:
            mixture = layer.mixture
            inner = (
                mixture.experts * mixture.inner_size + mixture.shared_size
                if mixture
                else self.inner_size
            )
            widths.append(2 * (self.heads + self.kv_heads) * self.head_size + 3 * inner)
        return self.hidden_size * sum(widths)
