"""The forward pass of every family. It calls nothing but kernels, so it can be captured."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from serve.kernels.protocol import (
    Batch,
    Collectives,
    Experts,
    Kernels,
    LayerCache,
    Linear,
    Norm,
    QKNorm,
)
from serve.models.mesh import Mesh
from serve.models.sharding import stage_layers
from serve.models.spec import CacheNeed, MixtureSpec, ModelSpec


@dataclass(frozen=True, slots=True)
class Attention:
    qkv: Linear
    qk_norm: QKNorm | None
    output: Linear
    rope: Tensor  # [rows, rotary size]
    scale: float
    window: int | None
    pinned: int
    collectives: Collectives  # among the ranks that divide the heads

    def store(self, kernels: Kernels, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        """Cache the keys and values, and return the queries."""
        qkv = kernels.linear(x, self.qkv)
        return kernels.rope_and_store(qkv, self.qk_norm, self.rope, cache, batch)

    def attend(self, kernels: Kernels, queries: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        mixed = kernels.attention(queries, cache, batch, self.scale, self.window, self.pinned)
        out = kernels.linear(mixed, self.output)
        self.collectives.all_reduce(out)
        return out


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
    load: Tensor | None = None  # [experts]: counts the tokens that are routed to each

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        logits = kernels.linear(x, self.router)
        routing = kernels.route(logits, self.spec.top_k, self.spec.renormalize)
        if self.load is not None:
            kernels.tally(routing, self.load)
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
class Embedding:
    table: Linear
    first_id: int  # of this rank's part of the vocabulary


@dataclass(frozen=True, slots=True)
class Head:
    norm: Norm
    weight: Linear
    widths: Sequence[int]  # each rank's part of the vocabulary


@dataclass(frozen=True, slots=True)
class LogitRows:
    """The tokens that need logits. The others are done once the last layer has their KV."""

    rows: Tensor  # [wanted], in the step's batch
    batch: Batch  # of these alone, with the last layer's block tables


@dataclass(frozen=True, slots=True)
class Decoder:
    """One rank's part of one stage. Only the first stage has an embedding, and the last a head."""

    spec: ModelSpec
    mesh: Mesh
    embedding: Embedding | None
    layers: list[Layer]
    head: Head | None

    @property
    def layer_indices(self) -> range:
        """Where `layers` stand among those of the whole model."""
        return stage_layers(self.spec, self.mesh.stages)[self.mesh.stage]

    @property
    def cache_needs(self) -> list[CacheNeed]:
        """Of each of `layers`, on this rank."""
        needs = self.spec.cache_needs(self.mesh.rank, self.mesh.size)
        return [needs[index] for index in self.layer_indices]

    def forward(
        self,
        kernels: Kernels,
        batches: Sequence[Batch],
        caches: Sequence[LayerCache],
        residual: Tensor,
        logit_rows: LogitRows | None = None,
    ) -> Tensor:
        """Write the batch's KV, and return [tokens, hidden] for the next stage or for `logits`.

        Each layer has a cache and a batch. The batches differ only in their block tables.
        `residual` is what the stage before returned, and is spent. The first stage ignores it.
        With `logit_rows`, only those rows are returned, and the pass cannot be captured.
        """
        collectives, multipliers = self.mesh.collectives, self.spec.multipliers
        if embedding := self.embedding:
            residual = kernels.embed(
                batches[0].token_ids, embedding.table, embedding.first_id, multipliers.embedding
            )
            collectives.all_reduce(residual)
        update, scale = None, multipliers.residual
        for layer, cache, batch in zip(self.layers, caches, batches, strict=True):
            x = kernels.add_rms_norm(residual, update, scale, layer.attention_norm)
            queries = layer.attention.store(kernels, x, cache, batch)
            if logit_rows and layer is self.layers[-1]:
                queries, residual = (
                    t.index_select(0, logit_rows.rows) for t in (queries, residual)
                )
                batch = logit_rows.batch
            update = layer.attention.attend(kernels, queries, cache, batch)
            x = kernels.add_rms_norm(residual, update, scale, layer.feed_forward_norm)
            update = layer.feed_forward(kernels, x)
            collectives.all_reduce(update)
        if self.head:
            return kernels.add_rms_norm(residual, update, scale, self.head.norm)
        # Only the sum is wanted, but from this kernel, so that it is rounded as in one stage.
        kernels.add_rms_norm(residual, update, scale, self.layers[-1].feed_forward_norm)
        return residual

    def logits(self, kernels: Kernels, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], in float32."""
        assert self.head
        ours = kernels.logits(hidden, self.head.weight)
        return self.mesh.collectives.all_gather(ours, self.head.widths)
