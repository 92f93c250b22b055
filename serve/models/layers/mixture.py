"""A mixture of experts: a router sends each token to a few of many MLPs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from serve.models.layers.mlp import MLP, MLPSpec, mlp_projections
from serve.models.sharding import Projection, Share, split
from serve.models.spec import FeedForwardSpec, RankLimit

if TYPE_CHECKING:
    from torch import Tensor

    from serve.kernels.protocol import Experts, Kernels, Linear
    from serve.models.loader import Loader


@dataclass(frozen=True, slots=True)
class RouterSpec:
    """How a token's experts are chosen and weighed."""

    top_k: int
    renormalize: bool  # a softmax over the chosen experts, not over all of them


@dataclass(frozen=True)
class MixtureSpec(FeedForwardSpec):
    """Routed experts. Ranks divide the columns of each, or under expert parallelism the experts."""

    experts: int
    inner_size: int  # of each
    router: RouterSpec
    shared: MLPSpec | None = None  # an expert that every token passes through, behind a gate
    kind: str = "mixture"

    def num_weights(self, hidden_size: int) -> int:
        return self._weights_with(self.experts, hidden_size)

    def active_weights(self, hidden_size: int) -> int:
        return self._weights_with(self.router.top_k, hidden_size)

    def rank_limit(self, expert_parallel: bool) -> RankLimit:
        limit = RankLimit(self.inner_size, "columns in an expert")
        if expert_parallel:
            limit = RankLimit(self.experts, "experts")
        return min(limit, self.shared.rank_limit(expert_parallel)) if self.shared else limit

    def load(self, loader: Loader, layer: str) -> Mixture:
        def gate(name: str, rows: int) -> Linear:
            """Never quantized: rounding hurts most where a few numbers decide a lot."""
            projection = Projection(f"{layer}.mlp", {name: Share.whole(rows)}, loader.hidden)
            return loader.linear(projection, min_bits=16)

        held = range(self.experts)
        if loader.expert_parallel:
            held = held[split(self.experts, loader.mesh.rank, loader.mesh.size).indices]
        shared = None
        if self.shared:
            mlp = self.shared.load(loader, layer, "mlp.shared_expert")
            shared = SharedExpert(mlp, gate("shared_expert_gate", 1))
        router = gate("gate", self.experts)
        return Mixture(self, layer, router, *self.load_experts(loader, layer, held), shared)

    def load_experts(
        self, loader: Loader, layer: str, held: Sequence[int]
    ) -> tuple[Experts, Tensor]:
        """Some of the experts, and the placement that finds them."""
        size = self.inner_size
        inner = Share.whole(size) if loader.expert_parallel else loader.share(size)
        gate_up, down = mlp_projections(f"{layer}.mlp.experts", loader.hidden, inner)
        return loader.experts(gate_up, down, held, self.experts)

    def _weights_with(self, experts: int, hidden_size: int) -> int:
        shared = self.shared.num_weights(hidden_size) if self.shared else 0
        return 3 * experts * self.inner_size * hidden_size + shared


@dataclass(frozen=True, slots=True)
class SharedExpert:
    mlp: MLP
    gate: Linear


@dataclass(frozen=True, slots=True)
class Mixture:
    """A layer's router, and a rank's share of its experts."""

    spec: MixtureSpec
    layer: str  # how the names of its tensors start
    router: Linear
    experts: Experts
    placement: Tensor  # [experts]: each one's index in `experts`, or -1 if another rank has it
    shared: SharedExpert | None
    token_counts: Tensor | None = None  # [experts]: if given, counts the tokens routed to each

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        router = self.spec.router
        routing = kernels.route(kernels.linear(x, self.router), router.top_k, router.renormalize)
        if self.token_counts is not None:
            kernels.tally(routing, self.token_counts)
        out = kernels.experts(x, self.experts, routing, self.placement)
        if shared := self.shared:
            kernels.add_gated(out, shared.mlp(kernels, x), kernels.linear(x, shared.gate))
        return out
