"""The forward pass of every family. It calls nothing but kernels, so it can be captured."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor

from serve.kernels.protocol import Batch, Kernels, LayerCache, Norm
from serve.models.layers.vocabulary import Embedding, Head, load_vocabulary
from serve.models.loader import Loader
from serve.models.mesh import Mesh
from serve.models.sharding import stage_layers
from serve.models.spec import CacheNeed, LayerSpec, ModelSpec


class Mixer(Protocol):
    """A rank's share of a `MixerSpec`. It runs in two halves, since some tokens need only one."""

    def store(self, kernels: Kernels, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        """Cache what later tokens will need of these, and return a row of queries for each."""

    def mix(self, kernels: Kernels, queries: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        """What to add to the residual for some or all of those rows, summed over the ranks."""


class FeedForward(Protocol):
    """A rank's share of a `FeedForwardSpec`."""

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        """This rank's term of what to add to the residual."""


@dataclass(frozen=True, slots=True)
class Layer:
    """A rank's share of a `LayerSpec`."""

    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: FeedForward

    @classmethod
    def load(cls, spec: LayerSpec, loader: Loader, prefix: str) -> Self:
        loader.source.unmap()
        return cls(
            loader.norm(f"{prefix}.input_layernorm", spec.norms),
            spec.mixer.load(loader, prefix),
            loader.norm(f"{prefix}.post_attention_layernorm", spec.norms),
            spec.feed_forward.load(loader, prefix),
        )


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

    @classmethod
    def load(cls, spec: ModelSpec, loader: Loader) -> Self:
        """Raises StartupError unless the checkpoint has exactly the tensors that `spec` implies."""
        mesh, source = loader.mesh, loader.source
        # The largest tensors come first, while there is most room for their second copy.
        embedding, head = load_vocabulary(spec, loader)
        ours, layers = stage_layers(spec, mesh.stages)[mesh.stage], []
        for index, layer in enumerate(spec.layers):
            prefix = f"model.layers.{index}"
            if index in ours:
                layers.append(Layer.load(layer, loader, prefix))
            else:
                source.leave(f"{prefix}.")
        source.check_all_read()
        source.unmap()
        return cls(spec, mesh, embedding, layers, head)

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
            x = kernels.add_rms_norm(residual, update, scale, layer.mixer_norm)
            queries = layer.mixer.store(kernels, x, cache, batch)
            if logit_rows and layer is self.layers[-1]:
                queries, residual = (
                    t.index_select(0, logit_rows.rows) for t in (queries, residual)
                )
                batch = logit_rows.batch
            update = layer.mixer.mix(kernels, queries, cache, batch)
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
