"""The nonlinearity that a product may end in. It needs no torch, so a spec can hold one."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Activation:
    """A function f of a product. If gated, the weight's rows are [gate; up], for f(gate) * up.

    silu          x * sigmoid(x)
    gelu          x * (1 + erf(x / sqrt(2))) / 2
    gelu_tanh     GELU, in its approximation by tanh
    relu2         max(x, 0) ** 2
    clamped_silu  x * sigmoid(alpha * x) with x at most `limit`; up is kept within it, and gains 1
    """

    function: Literal["silu", "gelu", "gelu_tanh", "relu2", "clamped_silu"]
    gated: bool = True
    alpha: float = 1.0
    limit: float = 0.0


SWIGLU = Activation("silu")
