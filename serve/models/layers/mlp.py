"""The dense feed-forward: down(silu(gate(x)) * up(x))."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from serve.models.sharding import Projection, Share
from serve.models.spec import FeedForwardSpec, RankLimit

if TYPE_CHECKING:
    from torch import Tensor

    from serve.kernels.protocol import Linear, ProductKernels
    from serve.models.loader import Loader


@dataclass(frozen=True)
class MLPSpec(FeedForwardSpec):
    """A gated MLP. Ranks divide its inner columns."""

    inner_size: int
    bias: bool = False
    kind: str = "mlp"

    def num_weights(self, hidden_size: int) -> int:
        return 3 * self.inner_size * hidden_size

    def rank_limit(self, expert_parallel: bool) -> RankLimit:
        return RankLimit(self.inner_size, "feed-forward columns")

    def load(self, loader: Loader, layer: str, name: str = "mlp") -> MLP:
        inner = loader.share(self.inner_size)
        gate_up, down = mlp_projections(f"{layer}.{name}", loader.hidden, inner)
        return MLP(
            loader.linear(gate_up, bias=self.bias, gated=True), loader.linear(down, bias=self.bias)
        )


@dataclass(frozen=True, slots=True)
class MLP:
    """A rank's columns of a gated MLP."""

    gate_up: Linear
    down: Linear

    def __call__(self, kernels: ProductKernels[Linear], x: Tensor) -> Tensor:
        return kernels.linear(kernels.linear(x, self.gate_up), self.down)


def mlp_projections(prefix: str, hidden: Share, inner: Share) -> tuple[Projection, Projection]:
    """The way in to the `inner` columns, and the way out."""
    return (
        Projection(prefix, {"gate_proj": inner, "up_proj": inner}, hidden, "gate_up_proj"),
        Projection(prefix, {"down_proj": hidden}, inner, "down_proj"),
    )
