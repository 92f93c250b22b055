"""The forward pass of every family. It calls nothing but kernels, so it can be captured."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from serve.kernels.protocol import Batch, Experts, Kernels, LayerCache, Linear, Norm, QKNorm
from serve.models.spec import MixtureSpec, ModelSpec


@dataclass(frozen=True, slots=True)
class Attention:
    qkv: Linear
    qk_norm: QKNorm | None
    output: Linear
    rope: Tensor  # [rows, rotary size]
    scale: float
    window: int | None

    def __call__(self, kernels: Kernels, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        qkv = kernels.linear(x, self.qkv)
        queries = kernels.rope_and_store(qkv, self.qk_norm, self.rope, cache, batch)
        mixed = kernels.attention(queries, cache, batch, self.scale, self.window)
        return kernels.linear(mixed, self.output)


@dataclass(frozen=True, slots=True)
class FeedForward:
    gate_up: Linear
    down: Linear

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        return kernels.linear(kernels.linear(x, self.gate_up), self.down)


@dataclass(frozen=True, slots=True)
class SharedExpert:
    feed_forward: FeedForward
    gate: Linear


@dataclass(frozen=True, slots=True)
class Mixture:
    spec: MixtureSpec
    router: Linear
    experts: Experts
    placement: Tensor  # [experts]: each one's index in `experts`, or -1 if another rank has it
    shared: SharedExpert | None

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        logits = kernels.linear(x, self.router)
        routing = kernels.route(logits, self.spec.top_k, self.spec.renormalize)
        out = kernels.experts(x, self.experts, routing, self.placement)
        if shared := self.shared:
            kernels.add_gated(out, shared.feed_forward(kernels, x), kernels.linear(x, shared.gate))
        return out


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward | Mixture


@dataclass(frozen=True, slots=True)
class Decoder:
    spec: ModelSpec
    kernels: Kernels
    embedding: Linear
    layers: Sequence[Layer]
    final_norm: Norm
    head: Linear

    def forward(self, batch: Batch, caches: Sequence[LayerCache]) -> Tensor:
        """Write the batch's KV, and return its final hidden states as [tokens, hidden]."""
        kernels, scale = self.kernels, self.spec.multipliers.residual
        residual = kernels.embed(
            batch.token_ids, self.embedding, 0, self.spec.multipliers.embedding
        )
        update = None
        for layer, cache in zip(self.layers, caches, strict=True):
            x = kernels.add_rms_norm(residual, update, scale, layer.attention_norm)
            update = layer.attention(kernels, x, cache, batch)
            x = kernels.add_rms_norm(residual, update, scale, layer.feed_forward_norm)
            update = layer.feed_forward(kernels, x)
        return kernels.add_rms_norm(residual, update, scale, self.final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], in float32."""
        return self.kernels.logits(hidden, self.head)
