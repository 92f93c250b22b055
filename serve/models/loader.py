"""Builds a rank's part of the decoder: which tensors make each weight, and how they are split."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from serve.kernels.protocol import Experts, Linear, Norm, QKNorm
from serve.models.decoder import (
    Attention,
    Decoder,
    Embedding,
    FeedForward,
    Head,
    Layer,
    Mixture,
    SharedExpert,
)
from serve.models.mesh import Alone, Mesh
from serve.models.sharding import Share, split, split_features, split_heads, stage_layers
from serve.models.spec import MixtureSpec, ModelSpec
from serve.models.weights import Matrix, Weights


class Loader:
    def __init__(self, spec: ModelSpec, weights: Weights, mesh: Mesh, whole_experts: bool) -> None:
        self._spec, self._weights, self._mesh = spec, weights, mesh
        self._source, self._device = weights.source, weights.packer.device
        self._whole_experts = whole_experts
        self._hidden = Share.whole(spec.hidden_size)
        # Rounding hurts most where a few numbers decide a lot: in routers, and in the head.
        self._exact = replace(weights, bits=None)
        self._fine = replace(weights, bits=weights.bits and 8)

    def load(self, max_length: int) -> Decoder:
        spec, mesh = self._spec, self._mesh
        # The largest tensors come first, while there is most room for their second copy.
        embedding, head = self._ends()
        rope = torch.from_numpy(spec.rope.table(max_length)).to(self._device)
        ours = stage_layers(spec, mesh.stages)[mesh.stage]
        layers = [self._layer(index, rope) for index in ours]
        self._source.leave(
            *(f"model.layers.{i}." for i in range(len(spec.layers)) if i not in ours)
        )
        self._source.check_all_read()
        return Decoder(spec, mesh, embedding, layers, head)

    def experts(self, layer: int, held: Sequence[int]) -> tuple[Experts, Tensor]:
        """Some of a layer's experts, and the placement map that finds them."""
        mixture = self._spec.layers[layer].mixture
        assert mixture
        self._source.unmap()
        prefix, count = f"model.layers.{layer}.mlp.experts", mixture.experts
        inner = Share.whole(mixture.inner_size)
        if not self._whole_experts:
            inner = self._split(mixture.inner_size)
        gate_up, down = self._feed_forward_matrices(prefix, inner)
        experts = self._weights.packer.pack_experts(
            (self._weights.expert(gate_up, index, count) for index in held),
            (self._weights.expert(down, index, count) for index in held),
        )
        self._source.leave(*(f"{prefix}.{index}." for index in range(count) if index not in held))
        placement = torch.full([count], -1, dtype=torch.int32)
        placement[list(held)] = torch.arange(len(held), dtype=torch.int32)
        return experts, placement.to(self._device)

    def _ends(self) -> tuple[Embedding | None, Head | None]:
        spec, mesh = self._spec, self._mesh
        shares = [split_features(spec.vocab_size, rank, mesh.size) for rank in range(mesh.size)]
        ours, tied = shares[mesh.rank], self._head_is_embedding()

        def table(weights: Weights, prefix: str, name: str) -> Linear:
            self._source.unmap()
            return weights.linear(Matrix(prefix, {name: ours}, self._hidden))

        embedding = head = None
        if mesh.stage == 0:
            weight = table(self._fine if tied else self._weights, "model", "embed_tokens")
            embedding = Embedding(weight, ours.start)
        if mesh.stage == mesh.stages - 1:
            if not tied:
                weight = table(self._fine, "", "lm_head")
            elif not embedding:
                weight = table(self._fine, "model", "embed_tokens")
            norm = self._norm("model.norm", spec.multipliers.logits)
            head = Head(norm, weight, [share.count for share in shares])
        self._source.leave("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight")
        return embedding, head

    def _head_is_embedding(self) -> bool:
        """A tied model may store its head too. As in transformers, it counts if it differs."""
        if not self._spec.tied_embeddings or "lm_head.weight" not in self._source:
            return self._spec.tied_embeddings
        shape = self._spec.vocab_size, self._spec.hidden_size
        names = "model.embed_tokens.weight", "lm_head.weight"
        embedding, head = (self._source.read(name, *shape) for name in names)
        return self._source.patched_after(*names) or torch.equal(embedding, head)

    def _layer(self, index: int, rope: Tensor) -> Layer:
        self._source.unmap()
        prefix, layer = f"model.layers.{index}", self._spec.layers[index]
        return Layer(
            self._norm(f"{prefix}.input_layernorm"),
            self._attention(f"{prefix}.self_attn", layer.window, rope),
            self._norm(f"{prefix}.post_attention_layernorm"),
            self._mixture(index, layer.mixture)
            if layer.mixture
            else self._feed_forward(f"{prefix}.mlp", self._spec.inner_size),
        )

    def _attention(self, prefix: str, window: int | None, rope: Tensor) -> Attention:
        spec, mesh, weights = self._spec, self._mesh, self._weights
        heads, kv_heads = split_heads(spec, mesh.rank, mesh.size)
        q, kv = heads.times(spec.head_size), kv_heads.times(spec.head_size)
        qk_norm = None
        if spec.qk_norm:
            per_head = spec.qk_norm == "head"
            qk_norm = QKNorm(
                weights.vector(f"{prefix}.q_norm.weight", spec.head_size if per_head else q.size),
                weights.vector(f"{prefix}.k_norm.weight", spec.head_size if per_head else kv.size),
                spec.norm_epsilon,
            )
        qkv = Matrix(prefix, {"q_proj": q, "k_proj": kv, "v_proj": kv}, self._hidden, "qkv_proj")
        return Attention(
            qkv=weights.linear(qkv, spec.qkv_bias),
            qk_norm=qk_norm,
            output=weights.linear(Matrix(prefix, {"o_proj": self._hidden}, q), spec.output_bias),
            rope=rope,
            scale=spec.multipliers.attention,
            window=window,
            pinned=spec.pinned,
            collectives=mesh.collectives if heads.count < heads.size else Alone(),
        )

    def _feed_forward(self, prefix: str, inner: int) -> FeedForward:
        gate_up, down = self._feed_forward_matrices(prefix, self._split(inner))
        bias = self._spec.mlp_bias
        return FeedForward(
            self._weights.linear(gate_up, bias, True), self._weights.linear(down, bias)
        )

    def _feed_forward_matrices(self, prefix: str, inner: Share) -> tuple[Matrix, Matrix]:
        return (
            Matrix(prefix, {"gate_proj": inner, "up_proj": inner}, self._hidden, "gate_up_proj"),
            Matrix(prefix, {"down_proj": self._hidden}, inner, "down_proj"),
        )

    def _mixture(self, layer: int, mixture: MixtureSpec) -> Mixture:
        prefix, mesh = f"model.layers.{layer}.mlp", self._mesh

        def gate(name: str, rows: int) -> Linear:
            return self._exact.linear(Matrix(prefix, {name: Share.whole(rows)}, self._hidden))

        held = range(mixture.experts)
        if self._whole_experts:
            held = held[split(mixture.experts, mesh.rank, mesh.size).indices]
        shared = None
        if mixture.shared_size:
            feed_forward = self._feed_forward(f"{prefix}.shared_expert", mixture.shared_size)
            shared = SharedExpert(feed_forward, gate("shared_expert_gate", 1))
        return Mixture(mixture, gate("gate", mixture.experts), *self.experts(layer, held), shared)

    def _norm(self, prefix: str, scale: float = 1.0) -> Norm:
        weight = self._weights.vector(f"{prefix}.weight", self._spec.hidden_size)
        return Norm(weight * scale, self._spec.norm_epsilon)

    def _split(self, size: int) -> Share:
        return split_features(size, self._mesh.rank, self._mesh.size)
