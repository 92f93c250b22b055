"""What a kernel back end provides, and the data that it is given.

Every kernel is invariant: an output element has one order of reduction, whatever else is in the
batch. Kernels take contiguous tensors on the back end's device, and indices are int32.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NewType, Protocol, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from serve.kernels.activation import SWIGLU, Activation
from serve.kernels.adapters import AdapterTable, TableShape
from serve.kernels.attention_options import AttentionOptions, QKVOptions
from serve.kernels.stored import Weight as Weight

# A back end has types of its own for packed weights and for caches, laid out as it likes.
LinearT = TypeVar("LinearT")
CacheT = TypeVar("CacheT")
ExpertsT = TypeVar("ExpertsT")

# Everyone else holds them under these names, and cannot look inside.
Linear = NewType("Linear", object)
LayerCache = NewType("LayerCache", object)
Experts = NewType("Experts", object)


class StatePages(NamedTuple):
    """Where each run's recurrent state comes from, and after which tokens it is kept.

    A page is a row of a layer's state cache, which is [pages, size] of float32. A run reads its
    source before it writes, so that may be one of its targets, but no other run's.
    """

    sources: Tensor  # [sequences]; -1 for a run that starts from nothing
    targets: Tensor  # [tokens], all different; -1 if the state after the token is not kept


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens: a run of consecutive positions from each of some sequences.

    A run may be empty. A back end may skip the work for a kind of run that is ruled out.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rope_rows: Tensor  # [tokens], rows of the RoPE table
    slots: Tensor  # [tokens], rows of block_tables
    query_starts: Tensor  # [sequences + 1], offsets into token_ids
    block_tables: Tensor  # [slots, max_blocks]
    has_decodes: bool = True  # whether a run may have one token
    has_prefills: bool = True  # whether a run may have more
    state_pages: StatePages | None = None  # for a recurrent layer, which needs no block tables


@dataclass(frozen=True, slots=True)
class CacheShape:
    """The size and precision of one layer's KV cache.

    With a `latent_size`, values are latents of that size, which serve as part of the keys too.
    """

    blocks: int
    block_size: int
    heads: int
    head_size: int
    dtype: torch.dtype  # integers come with a scale for each key and each value of each head
    latent_size: int = 0

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMSNorm over a whole row."""

    weight: Tensor  # [width], float32
    epsilon: float


@dataclass(frozen=True, slots=True)
class LayerNorm:
    """Takes a row to mean 0 and variance 1, and then scales and shifts each element."""

    weight: Tensor  # [width], float32
    bias: Tensor  # [width], float32
    epsilon: float


@dataclass(frozen=True, slots=True)
class GatedNorm:
    """An RMSNorm over each `span` of a row, and a product with silu(gate)."""

    weight: Tensor  # [width], float32
    span: int
    epsilon: float
    gate_first: bool  # whether the product comes before the norm


@dataclass(frozen=True, slots=True)
class Convolution:
    """A short causal convolution of each channel by itself: silu(conv(x)).

    If it is `gated`, a row is [before; after; x], and the result is after * conv(before * x).
    Its state is what it took in of the last `taps - 1` tokens, at the start of a page.
    """

    weight: Tensor  # [taps, channels], float32; the last tap meets the token itself
    bias: Tensor  # [channels], float32
    gated: bool = False


@dataclass(frozen=True, slots=True)
class Scan:
    """A linear recurrence: Mamba-2's, or the gated delta rule.

    Each head has a state S of [key_size, value_size], and consecutive heads share a query q and a
    key k. A token brings each head a value v and a step a, and for the delta rule a strength b:

        dt = softplus(a + step_bias)
        S *= exp(-dt * exp(log_rate))
        S += outer(k, sigmoid(b) * (v - k S) if delta_rule else dt * v)
        result = q S + skip * v

    The delta rule first scales k to length 1 and q to 1 / sqrt(key_size), with 1e-6 added to each
    sum of squares.
    """

    key_heads: int
    key_size: int
    value_size: int
    delta_rule: bool
    step_biases: Tensor  # [heads], float32
    log_rates: Tensor  # [heads], float32
    skips: Tensor  # [heads], float32
    start: int  # where in a page the heads' states begin


@dataclass(frozen=True, slots=True)
class Router:
    """How a token's logits choose its experts, and weigh them.

    An expert's score is its share of a softmax, or its logit's sigmoid. Its merit is its logit, or
    with a `correction` its score plus that. Experts form `groups` of equal size, each worth its
    two greatest merits. The `top_k` greatest merits in the `top_groups` best groups are chosen.
    """

    top_k: int
    renormalize: bool  # whether the chosen scores are divided by their sum
    sigmoid: bool = False
    correction: Tensor | None = None  # [experts], float32; only for sigmoids
    groups: int = 1
    top_groups: int = 1
    gains: Tensor | None = None  # [experts], float32: multiplies each one's weight at the end


class ExpertBiases(NamedTuple):
    """What each expert adds to its two products."""

    gate_up: Tensor  # [experts, rows]
    down: Tensor  # [experts, hidden]


class Routing(NamedTuple):
    """The experts that each token goes to, and their shares of its result."""

    experts: Tensor  # [tokens, top_k], the best first and the lower index among equals
    weights: Tensor  # [tokens, top_k], float32


class Biases(NamedTuple):
    """What to add to some rows of logits: a row of `amounts`, or -inf where a stop is too early."""

    amounts: Tensor  # [table rows, vocabulary], float32
    stops: Tensor  # [table rows, vocabulary], uint8: 1 for a token that would end the output
    rows: Tensor  # [entries], of the logits, all different
    table_rows: Tensor  # [entries]
    too_early: Tensor  # [entries], 1 or 0


class Penalties(NamedTuple):
    """How to penalize some rows of logits for the tokens that came before each.

    An entry's marks are four places in its slot's tokens: prompt_length, counted, settled, length.
    The tokens from `counted` to `settled` are added to `counts` for good, which only a slot's first
    entry may ask. Those from `settled` to `length` are drafts, and count for this entry alone.

    The logit of a token in the history is divided by `repetition`, or multiplied if not positive.
    If the token is in the output, it then loses `frequency` for each time, and `presence` once.
    """

    tokens: Tensor  # [slots, positions]
    counts: Tensor  # [slots, vocabulary]: twice the count in the output, plus 1 if in the prompt
    rows: Tensor  # [entries], of the logits, all different
    slots: Tensor  # [entries]
    marks: Tensor  # [entries, 4]
    amounts: Tensor  # [entries, 3], float32: repetition, frequency, presence


@dataclass(frozen=True, slots=True)
class Draws:
    """How to draw one token from each row of logits.

    A token's weight is exp((logit - greatest logit) / temperature). The filters apply in the order
    top_k, top_p, min_p, and keep every token that ties with one that they keep. The winner is the
    remaining token with the greatest weight / noise, where the noise is exponentially distributed:

        hash  = scramble(scramble(token ^ keys[0]) + keys[1])   # MurmurHash3's 32-bit finaliser
        noise = -log(1 - ((hash >> 1) + 0.5) / 2**31)

    That draws each token in proportion to its weight, with no state and no sum to be ordered.
    """

    temperatures: Tensor  # [rows], float32; 0 takes the first greatest logit
    top_ks: Tensor  # [rows]; 0 or less keeps all
    top_ps: Tensor  # [rows], float32
    min_ps: Tensor  # [rows], float32
    noise_keys: Tensor  # [rows, 2]


class TopLogprobs(NamedTuple):
    """The logprobs of one given token in each row, and of the likeliest."""

    token_ids: Tensor  # [rows, 1 + count]: the given token, then the likeliest in order
    logprobs: Tensor  # [rows, 1 + count], float32
    ranks: Tensor  # [rows], of the given token, from 1


class Collectives(Protocol):
    """Joins the results of the ranks that split a layer."""

    def all_reduce(self, x: Tensor) -> None:
        """Replace `x` by its sum over the ranks."""

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every rank's columns, side by side."""


class ProductKernels(Protocol[LinearT]):
    """Packs weights, and multiplies by them."""

    def pack_linear(
        self, weight: Weight, bias: Tensor | None, activation: Activation | None = None
    ) -> LinearT:
        """Take a host weight of [outputs, inputs], with twice the rows if it is gated."""

    def weight_bits(self, weights: torch.dtype) -> int:
        """The bits that one weight of this type takes once it is packed."""

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        """Of the tensors that kernels pass on, for a model with such weights."""

    def embed(self, token_ids: Tensor, table: LinearT, first_id: int, scale: float) -> Tensor:
        """Rows of a packed weight that starts at `first_id`, times `scale`. Other ids give 0."""

    def linear(self, x: Tensor, weight: LinearT) -> Tensor:
        """x W' + b, through the weight's activation if it has one."""

    def logits(self, hidden: Tensor, head: LinearT) -> Tensor:
        """`linear` with a float32 result."""

    def adapt(self, weight: LinearT, shape: TableShape) -> AdapterTable:
        """A table of adapters for a packed weight, with every slot empty."""

    def pack_heads(self, weights: Sequence[Weight]) -> Sequence[LinearT]:
        """Take a host weight for each head, and pack them in any number of pieces."""

    def linear_heads(self, x: Tensor, weights: Sequence[LinearT], kept: int) -> Tensor:
        """Keep the first `kept` elements of each head, and multiply the rest by its own weight."""


class AttentionKernels(Protocol[CacheT]):
    """Keeps keys and values in blocks, and attends to them."""

    def cache_dtypes(self, weights: torch.dtype) -> Sequence[torch.dtype]:
        """What the KV cache of such a model may hold, the default first."""

    def new_cache(self, shape: CacheShape) -> CacheT: ...

    def cache_tensors(self, cache: CacheT) -> Sequence[Tensor]:
        """Views of all its memory, each as [blocks, bytes] of uint8, to save and restore blocks."""

    def rope_and_store(
        self, qkv: Tensor, cache: CacheT, batch: Batch, options: QKVOptions
    ) -> Tensor:
        """Normalise and rotate the heads, cache the keys and values, and return any queries.

        `qkv` is spent. A value that is not finite is stored as 0, or it would reach earlier tokens
        through their zero weights.
        """

    def attention(
        self, queries: Tensor, cache: CacheT, batch: Batch, options: AttentionOptions
    ) -> Tensor:
        """Each query head's mixture of values.

        If those are latents, a head has a tail, whose product with a latent adds to the score.
        """


class RecurrenceKernels(Protocol):
    """Carries a state along each run, from and to the pages that `batch.state_pages` names.

    A page holds exactly what is carried, so the result is the same wherever a sequence is cut.
    Its layout within each kernel's part is the back end's own.
    """

    def convolve(self, x: Tensor, convolution: Convolution, pages: Tensor, batch: Batch) -> Tensor:
        """[tokens, channels]. Inputs before a sequence's start are 0."""

    def scan(self, qkv: Tensor, steps: Tensor, scan: Scan, pages: Tensor, batch: Batch) -> Tensor:
        """[tokens, heads * value_size]. A row of `steps` is each head's a, and then any b."""

    def gated_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor: ...


class EncoderKernels(Protocol):
    """Reads whole texts, which lie end to end with no padding, and pools their rows."""

    def add_layer_norm(self, x: Tensor, update: Tensor, norm: LayerNorm) -> Tensor:
        """x + update, normalised."""

    def encoder_attention(
        self, qkv: Tensor, query_starts: Tensor, heads: int, scale: float
    ) -> Tensor:
        """Each token sees all of its own run, and nothing is cached.

        A row of `qkv` is [queries; keys; values], with as many heads of each.
        """

    def mean_rows(self, x: Tensor, firsts: Tensor, counts: Tensor) -> Tensor:
        """[spans, width] of float32: the mean of each span of rows. No span is empty."""


class ExpertKernels(Protocol[ExpertsT]):
    """Routes tokens to experts, and mixes what those make of them."""

    def pack_experts(
        self,
        gate_ups: Iterable[Weight],
        downs: Iterable[Weight],
        activation: Activation = SWIGLU,
        biases: ExpertBiases | None = None,
    ) -> ExpertsT:
        """Take each expert's two host weights. The first ends in the activation."""

    def route(self, logits: Tensor, router: Router) -> Routing: ...

    def experts(
        self,
        x: Tensor,
        weights: ExpertsT,
        routing: Routing,
        placement: Tensor,
        weigh_inputs: bool = False,
    ) -> Tensor:
        """The weighted sum of each token's experts, added in the routing's order.

        `placement` gives each expert's index in `weights`, or -1 for one that another rank has.
        With `weigh_inputs`, a weight multiplies what goes into an expert and not what comes out.
        """

    def tally(self, routing: Routing, counts: Tensor) -> None:
        """Add the number of tokens routed to each expert to `counts`, [experts] of int32."""


class RowKernels(Protocol):
    """Updates each row of activations on its own."""

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, scale: float, norm: Norm
    ) -> Tensor:
        """Add `scale * update` to `residual` in place, and return what is stored, normalised."""

    def add(self, total: Tensor, x: Tensor, scale: float = 1.0, gain: float = 1.0) -> None:
        """Replace `total` by `(total + scale * x) * gain`."""

    def multiply(self, x: Tensor, by: Tensor) -> None:
        """Replace `x` by its product with a tensor of the same shape."""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Replace `x` by `cap * tanh(x / cap)`."""

    def add_gated(self, total: Tensor, x: Tensor, gate: Tensor) -> None:
        """Add `sigmoid(gate) * x` to `total` in place. `gate` is [tokens, 1]."""


class SamplingKernels(Protocol):
    """Adjusts float32 logits in place, and takes tokens and logprobs from them."""

    def add_biases(self, logits: Tensor, biases: Biases) -> None: ...

    def penalize(self, logits: Tensor, penalties: Penalties) -> None: ...

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """One token for each row of float32 logits; -1 for a row with NaN or no finite peak."""

    def logprobs(self, logits: Tensor, token_ids: Tensor, count: int) -> TopLogprobs:
        """Among equal logits the lower token id comes first."""


class CaptureKernels(Protocol):
    """Records the calls of a forward pass, to replay them without Python."""

    def capture_sizes(self, max_rows: int, decoding: bool) -> Sequence[int]:
        """The row counts, ascending, at which it pays to capture a step.

        A `decoding` capture serves only runs of one token. The others serve any runs.
        """

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a faster `forward`, which must call only kernels, on tensors that stay put.

        Its result holds until the next step begins.
        """


class KernelSet(
    ProductKernels[LinearT],
    AttentionKernels[CacheT],
    RecurrenceKernels,
    EncoderKernels,
    ExpertKernels[ExpertsT],
    RowKernels,
    SamplingKernels,
    CaptureKernels,
    Protocol[LinearT, CacheT, ExpertsT],
):
    """All that a back end provides, over its own types of weight and cache."""

    name: str  # back ends of one name give the same bits
    device: torch.device


Kernels: TypeAlias = KernelSet[Linear, LayerCache, Experts]


def opaque(kernels: KernelSet[LinearT, CacheT, ExpertsT]) -> Kernels:
    """Hide a back end's own types. It must be given back only what it has made itself."""
    return cast(Kernels, kernels)
