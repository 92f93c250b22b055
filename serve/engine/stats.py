"""What an engine reports about itself."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Stats:
    # At present:
    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    blocks: int = 0
    # Totals, which only grow:
    preemptions: int = 0
    prefix_queries: int = 0  # prompt tokens looked up in the cache
    prefix_hits: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    restarts: int = 0
    expert_tokens: list[list[int]] = field(default_factory=list)  # by layer and expert, if counted
