"""What an engine reports about itself."""

from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest


@dataclass(slots=True)
class Stats:
    """The gauges and counters of one engine, or their sum over replicas."""

    # At present:
    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    blocks: int = 0  # as users count them: one of these is a block of every cache group
    # Totals, which only grow:
    preemptions: int = 0
    prefix_queries: int = 0  # prompt tokens looked up in the cache
    prefix_hits: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    restarts: int = 0
    expert_tokens: list[list[int]] = field(default_factory=list)  # by layer and expert, if counted

    def totals(self) -> "Stats":
        return replace(self, running=0, waiting=0, blocks_used=0, blocks=0)

    def __add__(self, other: "Stats") -> "Stats":
        counts = [getattr(self, f.name) + getattr(other, f.name) for f in fields(self)[:-1]]
        layers = zip_longest(self.expert_tokens, other.expert_tokens, fillvalue=())
        experts = [list(map(sum, zip_longest(*pair, fillvalue=0))) for pair in layers]
        return replace(Stats(*counts), expert_tokens=experts)
