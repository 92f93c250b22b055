"""What the host does for each step of a real model's shape, over a driver that runs nothing."""

import json

import pytest

from tests.kernels.compiling import run_compiled

SAMPLER = {"_product": 1, "_survey_draws": 1, "_sample": 1}


@pytest.fixture(
    scope="module",
    params=[
        ("3.6", 28, "Qwen3-0.6B"),
        ("installed", 1, "Llama-3.1-8B", "--quantization", "int4"),
    ],
    ids=["Qwen3-0.6B", "Llama-3.1-8B"],
)
def counted(request, tmp_path_factory):
    version, layers, *arguments = request.param
    cache = tmp_path_factory.mktemp("triton")
    steps = run_compiled(version, cache, "stub_gpu", *arguments, "--layers", str(layers))
    return layers, json.loads(steps)


@pytest.mark.parametrize("step", ["decoding", "mixed"])
def test_a_step_that_fits_a_bucket_is_one_replay_and_the_sampler(counted, step):
    assert counted[1][step] == {"replays": 1} | SAMPLER


def test_nothing_is_compiled_or_launched_on_an_empty_grid_after_warm_up(counted):
    _, steps = counted
    assert {"_logprobs", "_penalize", "_add_biases"} <= steps["adjusted"].keys()
    assert "_logprobs" in steps["scored"]
    assert [name for name, counts in steps.items() if {"compiled", "empty"} & counts.keys()] == []


def test_a_larger_step_launches_only_the_attention_that_its_runs_need(counted):
    layers, steps = counted
    large, prompt = steps["large"], steps["part of a prompt"]
    # In the last layer only each sequence's last token attends.
    assert (large["replays"], large["_attention"], large["_merge"]) == (0, 2 * layers - 1, layers)
    assert (prompt["_attention"], prompt.get("_merge")) == (layers, 1)
