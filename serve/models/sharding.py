"""Which part of a model each rank holds. Nothing needs to divide evenly."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from serve.config import Config
from serve.errors import StartupError
from serve.models.spec import LayerSpec, ModelSpec

_GRANULE = 32  # cuts fall between vectors, and between the groups of a quantized weight
_HEAD_SHARE = 0.5  # the last stage has the output head too, but prompt tokens skip that


@dataclass(frozen=True, slots=True)
class Share:
    """The part `start:stop` of a dimension that is `size` long."""

    size: int
    start: int
    stop: int

    @classmethod
    def whole(cls, size: int) -> "Share":
        return cls(size, 0, size)

    @property
    def count(self) -> int:
        return self.stop - self.start

    @property
    def indices(self) -> slice:
        return slice(self.start, self.stop)

    def times(self, factor: int) -> "Share":
        return Share(self.size * factor, self.start * factor, self.stop * factor)


def split(size: int, rank: int, ranks: int) -> Share:
    return Share(size, size * rank // ranks, size * (rank + 1) // ranks)


def split_features(size: int, rank: int, ranks: int) -> Share:
    granule = _GRANULE if size >= 4 * _GRANULE * ranks else 1
    share = split(-(-size // granule), rank, ranks).times(granule)
    return Share(size, share.start, min(share.stop, size))


def split_heads(spec: ModelSpec, rank: int, ranks: int) -> tuple[Share, Share]:
    """A rank's query heads, and the KV heads that they read."""
    group = spec.heads // spec.kv_heads
    if spec.qk_norm == "row":  # the norm spans all heads, so every rank computes them all
        rank, ranks = 0, 1
    if ranks <= spec.kv_heads:
        kv = split(spec.kv_heads, rank, ranks)
        return kv.times(group), kv
    # Several ranks hold the same KV head, and divide its query heads.
    teams = [split(ranks, head, spec.kv_heads) for head in range(spec.kv_heads)]
    head = next(head for head, team in enumerate(teams) if rank < team.stop)
    part = split(group, rank - teams[head].start, teams[head].count)
    queries = Share(spec.heads, head * group + part.start, head * group + part.stop)
    return queries, Share(spec.kv_heads, head, head + 1)


def stage_layers(spec: ModelSpec, stages: int) -> list[range]:
    """Consecutive layers for each stage, as near to equal in cost as cuts between them allow."""
    ends = list(accumulate((_cost(spec, layer) for layer in spec.layers), initial=0))
    total, count = ends[-1] + _HEAD_SHARE * spec.vocab_size, len(spec.layers)
    cuts = [0]
    for left in range(stages - 1, 0, -1):
        target = ends[cuts[-1]] + (total - ends[cuts[-1]]) / (left + 1)
        options = range(cuts[-1] + 1, count - left + 1)
        cuts.append(min((abs(ends[cut] - target), cut) for cut in options)[1])
    return [range(*bounds) for bounds in pairwise([*cuts, count])]


def check_layout(spec: ModelSpec, config: Config) -> None:
    mixtures = [layer.mixture for layer in spec.layers if layer.mixture]
    if config.enable_expert_parallel and not mixtures:
        raise StartupError(f"enable_expert_parallel needs experts, and {config.model} has none.")
    limits = {spec.heads: "attention heads", spec.inner_size: "feed-forward columns"}
    for mixture in mixtures:
        if config.enable_expert_parallel:
            limits[mixture.experts] = "experts"
        else:
            limits[mixture.inner_size] = "columns in an expert"
    for option, (most, reason) in {
        "tensor_parallel_size": min(limits.items()),
        "pipeline_parallel_size": (len(spec.layers), "layers"),
    }.items():
        if (size := getattr(config, option)) > most:
            raise StartupError(
                f"{option} is {size}, but the model has {most} {reason}. "
                f"Any size from 1 to {most} works."
            )


def _cost(spec: ModelSpec, layer: LayerSpec) -> int:
    """The weights that a token meets, in units of the hidden size."""
    mixture = layer.mixture
    inner = mixture.top_k * mixture.inner_size + mixture.shared_size if mixture else spec.inner_size
    return 2 * (spec.heads + spec.kv_heads) * spec.head_size + 3 * inner
