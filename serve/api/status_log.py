"""One line about the engine every few seconds, and none while it is idle."""

import logging
import time

from serve.api.metrics import Metrics
from serve.service import Service

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 10


class StatusLog:
    """Logs the load, and the rates since its last line."""

    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._service, self._metrics = service, metrics
        self._since = time.monotonic()
        self._prompt_tokens = self._output_tokens = 0  # the totals at that time

    def write_if_due(self) -> None:
        seconds = time.monotonic() - self._since
        if seconds < _INTERVAL_SECONDS:
            return
        stats = self._service.stats
        prompt_tokens = self._metrics.prompt_tokens - self._prompt_tokens
        output_tokens = self._metrics.output_tokens - self._output_tokens
        self._since += seconds
        self._prompt_tokens += prompt_tokens
        self._output_tokens += output_tokens
        if not (prompt_tokens or output_tokens or stats.running or stats.waiting):
            return
        parts = [
            f"{stats.running:,} running",
            f"{stats.waiting:,} waiting",
            f"{prompt_tokens / seconds:,.1f} prompt tokens/s",
            f"{output_tokens / seconds:,.1f} output tokens/s",
            f"KV cache {stats.blocks_used / max(stats.blocks, 1):.1%} used",
        ]
        if stats.prefix_queries:
            parts.append(f"{stats.prefix_hits / stats.prefix_queries:.0%} prefix hits")
        if stats.draft_tokens:
            parts.append(f"{stats.accepted_tokens / stats.draft_tokens:.0%} of drafts accepted")
        if stats.preemptions:
            parts.append(f"{stats.preemptions:,} preemptions")
        logger.info(", ".join(parts))
