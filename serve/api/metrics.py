"""Prometheus metrics with vLLM's names, labels and buckets, so that its dashboards carry over."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Histogram, Metric, generate_latest

from serve.api.admission import Admission
from serve.api.probes import Lifecycle, State
from serve.engine.requests import Request, Update
from serve.outputs import FinishReason
from serve.service import Service

# fmt: off
_FIRST_TOKEN_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5,
                        5, 7.5, 10, 20, 40, 80, 160, 640, 2560)
_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5,
                  10, 20, 40, 80)
_REQUEST_SECONDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480,
                    960, 1920, 7680)
# fmt: on


@dataclass(frozen=True, slots=True)
class HttpCounts:
    """The HTTP side's counters. No client chooses a key, so the labels are few."""

    errors: Mapping[int, int]  # by status
    dropped_connections: Mapping[str, int]  # by reason


@dataclass(slots=True)
class _Samples:
    """The sequences of one prompt."""

    unfinished: int  # one that is cut short never counts as finished
    longest: int = 0


@dataclass(slots=True)
class _Timeline:
    """The moments of one open sequence. The later ones are 0 until its first update."""

    samples: _Samples
    prompt_tokens: int
    submitted: float
    scheduled: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    output_tokens: int = 0


class Metrics:
    """The server's metrics, and the tracker's `Observer` that fills their histograms.

    All else is read only when it is scraped.
    """

    def __init__(
        self,
        service: Service,
        admission: Admission,
        lifecycle: Lifecycle,
        http: HttpCounts,
        model_name: str,
    ) -> None:
        self.prompt_tokens = 0
        self.output_tokens = 0
        self._service, self._admission = service, admission
        self._lifecycle, self._http = lifecycle, http
        self._labels = {"model_name": model_name, "engine": "0"}
        self._open: dict[int, _Timeline] = {}
        self._endings = dict.fromkeys(get_args(FinishReason), 0)
        self._registry = CollectorRegistry()
        self._registry.register(self)

        add = self._histogram
        self._first_token = add(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_SECONDS
        )
        self._gap = add("inter_token_latency_seconds", "Between two outputs.", _TOKEN_SECONDS)
        self._mean_gap = add(
            "request_time_per_output_token_seconds", "Decode time over tokens.", _TOKEN_SECONDS
        )
        self._whole = add("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue = add("request_queue_time_seconds", "From arrival to the first step.")
        self._prefill = add("request_prefill_time_seconds", "From first step to first token.")
        self._decode = add("request_decode_time_seconds", "From the first token to the last.")
        self._inference = add("request_inference_time_seconds", "Prefill and decode time.")
        lengths = _one_two_five(service.frontend.max_length)
        self._prompt_length = add("request_prompt_tokens", "Tokens in a prompt.", lengths)
        self._output_length = add("request_generation_tokens", "Tokens in an output.", lengths)
        self._longest_output = add(
            "request_max_num_generation_tokens", "Tokens in a prompt's longest output.", lengths
        )

    def submitted(self, requests: Sequence[Request]) -> None:
        samples, now = _Samples(len(requests)), time.monotonic()
        for request in requests:
            self._open[request.id] = _Timeline(samples, len(request.prompt), now)

    def advanced(self, update: Update) -> None:
        now, timeline = time.monotonic(), self._open[update.id]
        if timeline.first_token:
            self._gap.observe(now - timeline.last_token)
        else:
            timeline.scheduled = timeline.submitted + update.queue_seconds
            timeline.first_token = now
            self.prompt_tokens += timeline.prompt_tokens
            self._first_token.observe(now - timeline.submitted)
        timeline.last_token = now
        timeline.output_tokens += len(update.token_ids)
        self.output_tokens += len(update.token_ids)

    def finished(self, sequence_id: int, reason: FinishReason) -> None:
        timeline = self._open.pop(sequence_id)
        self._endings[reason] += 1
        if reason in ("abort", "error"):  # cut short, so its times would flatter the server
            return
        decode = timeline.last_token - timeline.first_token
        self._whole.observe(timeline.last_token - timeline.submitted)
        self._queue.observe(timeline.scheduled - timeline.submitted)
        self._prefill.observe(timeline.first_token - timeline.scheduled)
        self._decode.observe(decode)
        self._inference.observe(timeline.last_token - timeline.scheduled)
        self._prompt_length.observe(timeline.prompt_tokens)
        self._output_length.observe(timeline.output_tokens)
        if timeline.output_tokens > 1:
            self._mean_gap.observe(decode / (timeline.output_tokens - 1))
        samples = timeline.samples
        samples.unfinished -= 1
        samples.longest = max(samples.longest, timeline.output_tokens)
        if not samples.unfinished:
            self._longest_output.observe(samples.longest)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The gauges and counters, for the registry."""
        stats, capacity = self._service.stats, self._service.frontend.capacity
        for name, text, value in (
            ("vllm:num_requests_running", "Sequences in the running batch.", stats.running),
            ("vllm:num_requests_waiting", "Sequences in the queue.", stats.waiting),
            ("vllm:kv_cache_usage_perc", "Share of KV blocks in use, from 0 to 1.",
             stats.blocks_used / max(stats.blocks, 1)),
            ("vllm:prompt_tokens_total", "Prompt tokens, cached or not.", self.prompt_tokens),
            ("vllm:generation_tokens_total", "Generated tokens.", self.output_tokens),
            ("vllm:prefix_cache_queries_total", "Prompt tokens looked up.", stats.prefix_queries),
            ("vllm:prefix_cache_hits_total", "Prompt tokens found cached.", stats.prefix_hits),
            ("vllm:num_preemptions_total", "Sequences sent back to the queue.", stats.preemptions),
            ("vllm:spec_decode_num_drafts_total", "Drafts checked.", stats.drafts),
            ("vllm:spec_decode_num_draft_tokens_total", "Tokens drafted.", stats.draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens_total", "Drafted tokens that were accepted.",
             stats.accepted_tokens),
            ("lockstep:restarts_total", "Times that workers were replaced.", stats.restarts),
        ):  # fmt: skip
            yield self._family(name, text, [({}, value)])
        yield self._family(
            "vllm:request_success_total",
            "Finished sequences.",
            [({"finished_reason": reason}, count) for reason, count in self._endings.items()],
        )
        yield self._family(
            "vllm:admission_rejections_total",
            "Requests refused because the queue was full.",
            [({"reason": "max_num_queued_reqs"}, self._admission.rejections)],
        )
        yield self._family(
            "lockstep:http_errors_total",
            "HTTP requests that ended with a status from 400 up.",
            [({"status": str(status)}, count) for status, count in self._http.errors.items()],
        )
        yield self._family(
            "lockstep:connections_dropped_total",
            "Connections closed because their headers were late, or to make room.",
            [({"reason": why}, count) for why, count in self._http.dropped_connections.items()],
        )
        present, _ = self._lifecycle.describe()
        yield self._family(
            "lockstep:engine_state",
            "1 for the state that the engine is in, and 0 for the others.",
            [({"state": state}, state == present) for state in get_args(State)],
        )
        yield self._family(
            "lockstep:expert_tokens_total",
            "Tokens routed to an expert, counted while expert load is balanced.",
            [
                ({"layer": str(layer), "expert": str(expert)}, count)
                for layer, counts in enumerate(stats.expert_tokens)
                for expert, count in enumerate(counts)
            ],
        )
        cache = {"block_size": str(capacity.block_size), "num_gpu_blocks": str(stats.blocks)}
        yield self._family("vllm:cache_config_info", "The KV cache's size.", [(cache, 1)])

    def _family(
        self, name: str, text: str, samples: Sequence[tuple[dict[str, str], float]]
    ) -> Metric:
        kind = "counter" if name.endswith("_total") else "gauge"
        family = Metric(name.removesuffix("_total"), text, kind)
        for labels, value in samples:
            family.add_sample(name, self._labels | labels, value)
        return family

    def _histogram(
        self, name: str, text: str, buckets: Sequence[float] = _REQUEST_SECONDS
    ) -> Histogram:
        family = Histogram(
            f"vllm:{name}", text, self._labels.keys(), buckets=buckets, registry=self._registry
        )
        return family.labels(**self._labels)


def _one_two_five(greatest: int) -> list[int]:
    series = (first * 10**power for power in range(len(str(greatest))) for first in (1, 2, 5))
    return [value for value in series if value <= greatest]
