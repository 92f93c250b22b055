"""Ranks as threads, which is quick enough to try every family and every size."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from serve import SamplingParams
from serve.config import Config
from serve.core.commands import EngineState
from serve.core.engine_core import EngineCore
from serve.engine.requests import Request
from serve.kernels.cpu import CpuKernels
from serve.models.description import describe_model
from serve.models.mesh import Mesh
from serve.models.sharding import stage_layers
from serve.workers.balancer import balance
from serve.workers.worker import Worker
from tests.checkpoints import load_oracle, oracle_logprobs, random_prompt, save_model, shaken_copy
from tests.models.cases import CASES

PROMPT = random_prompt(40)["prompt_token_ids"]
SCORED = SamplingParams(prompt_logprobs=0)


class Table:
    """Where threads put down their tensors and pick up the others'."""

    def __init__(self, size):
        self.parts, self.barrier = [None] * size, threading.Barrier(size, timeout=60)


class Collectives:
    def __init__(self, table, rank):
        self.table, self.rank = table, rank

    def gather(self, x):
        self.table.parts[self.rank] = x.clone()
        self.table.barrier.wait()
        parts = list(self.table.parts)
        self.table.barrier.wait()
        return parts

    def all_reduce(self, x):
        x.copy_(sum(self.gather(x)))

    def all_gather(self, x, widths):
        assert x.shape[1] == widths[self.rank]
        return torch.cat(self.gather(x), dim=1)


class CountingKernels(CpuKernels):
    packed = 0

    def matrices(self, jobs):
        packed = super().matrices(jobs)
        self.packed += sum(m.layout.rows * m.layout.inputs for each in packed for m in each)
        return packed


def on_every_rank(folder, size, work, **options):
    config = Config(
        str(folder), tensor_parallel_size=size, kv_cache_dtype="float32", enforce_eager=True
    )
    config, table = replace(config, **options), Table(size)
    model = describe_model(config)

    def run(rank):
        kernels, mesh = CountingKernels(1), Mesh(rank, size, collectives=Collectives(table, rank))
        return work(
            EngineCore(config, EngineState(model), Worker(config, kernels, mesh)).engine, kernels
        )

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def score(engine, prompt=PROMPT, long_rope=False):
    engine.add(Request(0, prompt, SCORED, 0, 0, frozenset(), True, long_rope, b""))
    while not (updates := engine.step()):
        pass
    return [entry.logprobs[0] for entry in updates[0].prompt_logprobs]


def expected_scores(folder):
    rows = oracle_logprobs(load_oracle(folder), PROMPT)
    return pytest.approx([float(rows[i, token]) for i, token in enumerate(PROMPT[1:])], abs=1e-3)


@pytest.mark.parametrize(
    ("family", "config", "sizes", "whole_experts"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, [2, 3, 5, 6], False),
        ("phi3", {}, [2, 4], False),
        ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}, [3], False),
        ("olmoe", {"num_experts": 5, "num_experts_per_tok": 2}, [2], False),
        ("granitemoe", {"num_local_experts": 5}, [2], False),
        ("granitemoe", {"num_local_experts": 5}, [2, 5], True),
        ("mixtral", {"num_local_experts": 5}, [3], True),
    ],
)
def test_any_split_matches_transformers(tmp_path, family, config, sizes, whole_experts):
    expected = expected_scores(save_model(tmp_path, family, **config))
    for size in sizes:
        ranks = on_every_rank(
            tmp_path, size, lambda engine, _: score(engine), enable_expert_parallel=whole_experts
        )
        assert ranks == [expected] * size


@pytest.mark.parametrize("whole_experts", [False, True])
def test_a_rank_holds_about_its_share_of_the_weights(tmp_path, whole_experts):
    folder = save_model(tmp_path, "mixtral")
    [whole] = on_every_rank(folder, 1, lambda _, kernels: kernels.packed)
    halves = on_every_rank(
        folder, 2, lambda _, kernels: kernels.packed, enable_expert_parallel=whole_experts
    )
    assert halves == pytest.approx([whole / 2] * 2, rel=0.02)


def test_stages_are_balanced_with_the_head_counted(tiny):
    spec = describe_model(Config(str(tiny))).spec
    attention, mlp = spec.layers[0].parts
    layer_cost = 2 * (attention.heads + attention.kv_heads) * attention.head_size
    layer_cost += 3 * mlp.inner_size
    spec = replace(spec, layers=spec.layers * 15, vocab_size=12 * layer_cost)
    assert [len(each) for each in stage_layers(spec, 3)] == [12, 12, 6]
    assert [len(each) for each in stage_layers(spec, 30)] == [1] * 30


def test_balancing_stops_within_a_tenth_of_the_mean_or_when_no_swap_helps():
    rng, owners = np.random.default_rng(0), np.repeat(np.arange(4), 8)
    for _ in range(50):
        load = np.sort(rng.integers(100, 1000, 32))
        balanced = balance(load, owners, 4)
        assert np.bincount(balanced, load) == pytest.approx([load.sum() / 4] * 4, rel=0.1)
        assert np.bincount(balanced).tolist() == [8] * 4
    assert balance(np.array([100, 1, 1, 1]), np.array([0, 0, 1, 1]), 2).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4, with experts and keys as values"])
def test_experts_that_move_between_ranks_keep_their_biases_and_norms(tmp_path, name):
    def move(engine, _):
        balancer = engine.executor._model.balancer
        before = balancer._mixtures()[0].placement
        balancer._move({layer: 1 - owners for layer, owners in balancer._owners.items()})
        assert ((before < 0) != (balancer._mixtures()[0].placement < 0)).all()
        return score(engine)

    expected = expected_scores(CASES[name].save(tmp_path))
    ranks = on_every_rank(tmp_path, 2, move, enable_expert_parallel=True, enable_eplb=True)
    assert ranks == [expected] * 2


def test_balancing_evens_out_a_skewed_mixture_and_keeps_its_answers(tmp_path):
    def favour_the_first_rank(name, tensor):
        tensor[:4] *= 4 if name.endswith("gate.weight") else 1
        return tensor

    whole = save_model(tmp_path / "whole", "mixtral", num_hidden_layers=1)
    folder = shaken_copy(whole, tmp_path / "skewed", change=favour_the_first_rank)

    def serve(engine, _):
        for seed in range(130):
            score(engine, random_prompt(120, seed)["prompt_token_ids"])
        [layer] = engine.executor._model.decoder.layers
        load = np.array(engine.stats.expert_tokens[0])
        ours = layer.feed_forward.placement.numpy() >= 0
        return load[:4].sum() / load.sum(), load[ours].sum() / load.sum(), score(engine)

    for before, after, scores in on_every_rank(
        folder, 2, serve, enable_expert_parallel=True, enable_eplb=True
    ):
        assert before > 1.3 / 2
        assert after == pytest.approx(1 / 2, rel=0.1)
        assert scores == expected_scores(folder)
