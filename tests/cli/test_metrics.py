"""/metrics and the status line, held against what clients were told."""

import logging
from collections import Counter
from types import SimpleNamespace

import pytest

from serve.api import status_log
from serve.engine.stats import Stats
from tests.checkpoints import random_prompt
from tests.server import ENDLESS, wait_for


def totals(server):
    found = Counter()
    for name, labels, value, *_ in server.samples():
        assert (labels["model_name"], labels["engine"]) == ("tiny", "0")
        found[labels.get("finished_reason") or name.removeprefix("vllm:")] += value
    return found


def test_counters_and_histograms_agree_with_the_replies(server):
    before = totals(server)
    body = {"prompt": random_prompt(40, seed=3)["prompt_token_ids"], "ignore_eos": True}
    usages = [server.post(json=body | {"max_tokens": n}).json()["usage"] for n in (5, 12)]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    wait_for(lambda: (totals(server) - before)["prefix_cache_hits_total"] == cached == 32)

    grown = totals(server) - before
    assert grown["prompt_tokens_total"] == grown["request_prompt_tokens_sum"] == 80
    assert grown["generation_tokens_total"] == grown["request_generation_tokens_sum"] == 17
    assert (grown["length"], grown["stop"], grown["abort"]) == (2, 0, 0)
    assert grown["time_to_first_token_seconds_count"] == 2
    assert grown["inter_token_latency_seconds_count"] == 17 - 2
    assert grown["e2e_request_latency_seconds_sum"] == pytest.approx(
        grown["time_to_first_token_seconds_sum"] + grown["inter_token_latency_seconds_sum"]
    )
    assert 0 < grown["request_queue_time_seconds_sum"] < grown["time_to_first_token_seconds_sum"]


def test_the_longest_output_of_each_prompt_is_observed_once(server):
    before = totals(server)
    body = {"prompt": [[5], [6]], "n": 3, "seed": 1, "max_tokens": 40, "logprobs": 0}
    choices = server.post(json=body | {"stop_token_ids": list(range(100, 150))}).json()["choices"]
    lengths = [len(choice["logprobs"]["tokens"]) for choice in choices]
    assert len(set(lengths[:3])) > 1
    grown = totals(server) - before
    assert grown["request_max_num_generation_tokens_count"] == 2
    assert grown["request_max_num_generation_tokens_sum"] == max(lengths[:3]) + max(lengths[3:])


def test_an_aborted_request_is_counted_but_not_timed(server):
    before = totals(server)
    with server.stream(ENDLESS) as response:
        next(response.iter_lines())
    wait_for(lambda: (totals(server) - before)["abort"] == 1)
    assert (totals(server) - before)["e2e_request_latency_seconds_count"] == 0


def test_http_errors_are_counted_by_status_alone(server):
    def errors():
        return Counter(server.by_label("lockstep:http_errors_total", "status"))

    before = errors()
    for path in ("/one", "/another"):
        server.post(path)
    server.post(json={"prompt": []})
    server.post(json={"prompt": [5], "max_tokens": 1})
    assert server.probe("/v1/models") == [401]
    wait_for(lambda: errors() - before == {"404": 2, "400": 1, "401": 1})


def test_the_status_line_gives_rates_while_busy_and_is_silent_when_idle(monkeypatch, caplog):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(status_log, "time", clock)
    service = SimpleNamespace(stats=Stats(running=3, waiting=1, blocks_used=5, blocks=20))
    log = status_log.StatusLog(service, SimpleNamespace(prompt_tokens=900, output_tokens=250))
    with caplog.at_level(logging.INFO, "serve"):
        for now in (4, 10, 12, 25):
            clock.monotonic = lambda now=now: now
            log.write_if_due()
            if now > 10:
                service.stats = Stats(blocks=20)
    assert caplog.messages == [
        "3 running, 1 waiting, 90.0 prompt tokens/s, 25.0 output tokens/s, KV cache 25.0% used"
    ]
