"""Models whose layers keep different amounts of KV: some a window of it, and some all."""

from collections import Counter
from dataclasses import replace

import pytest

from serve import LLM, SamplingParams
from serve.config import Config
from serve.core.inline import InlineEngine
from serve.errors import StartupError
from serve.kernels.cpu import CpuKernels
from serve.models.description import describe_model
from serve.models.sharding import stage_layers
from serve.workers.cache_groups import assign_caches, group_layers, group_windows, kv_needs
from tests.checkpoints import (
    answer,
    assert_matches_oracle,
    load_oracle,
    random_prompt,
    save_hybrid,
)
from tests.engine.fake_executor import make_engine, make_request, output_of, run, solo_output
from tests.engine.test_scheduling import prompt
from tests.models.cases import CASES

WINDOW = 32
PARAMS = SamplingParams(seed=1, max_tokens=20, ignore_eos=True, logprobs=2)
TOKEN_BYTES = 6 * 2 * 2 * (12 * 2 + 4)  # in all six layers, with the scales of int16


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return save_hybrid(folder, "WWWWWF", WINDOW, max_position_embeddings=2048)


def generate(llm, prompt, params=PARAMS):
    return llm.generate(prompt, params, use_tqdm=False)[0]


def with_mixers(spec, changes):
    """A layer like the model's first for each of `changes` to its mixer."""
    layer = spec.layers[0]
    layers = (replace(layer, mixer=replace(layer.mixer, **change)) for change in changes)
    return replace(spec, layers=tuple(layers))


def test_at_50_windows_a_fifth_of_the_memory_gives_the_same_bits(hybrid, monkeypatch):
    long = random_prompt(50 * WINDOW - PARAMS.max_tokens)
    fifth = {"kv_cache_memory_bytes": int(0.2 * 50 * WINDOW * TOKEN_BYTES)}
    llm = LLM(hybrid, **fifth)
    result = generate(llm, long)
    assert llm._frontend.capacity.tokens == 0.2 * 50 * WINDOW
    with pytest.raises(ValueError, match="the KV cache holds"):
        generate(llm, random_prompt(2000))

    for module in "cache_groups", "runner":  # one group, in which every layer keeps everything
        monkeypatch.setattr(f"serve.workers.{module}.group_layers", lambda *_: [0] * 6)
    assert answer(generate(LLM(hybrid), long)) == answer(result)
    with pytest.raises(ValueError, match="the KV cache holds 320"):
        generate(LLM(hybrid, **fifth), long)


def test_with_memory_to_spare_it_still_holds_under_a_quarter():
    engine = make_engine(blocks=6 * 400, budget=16, windows=(8,) * 5 + (None,))
    engine.add(make_request(0, prompt(390), max_tokens=10))
    used = []
    while engine.busy:
        engine.step()
        used.append(engine.stats.blocks_used)
    assert engine.stats.blocks == 400
    assert 100 / 6 < max(used) < 100 / 4


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_it_matches_transformers_while_blocks_pass_between_groups(hybrid, kernels):
    pool = {"kv_cache_dtype": "float32", "kv_cache_memory_bytes": 80 * 6 * 2 * 2 * 12 * 4}
    llm = LLM(hybrid, kernels=kernels, block_size=4, **pool)
    params = SamplingParams(temperature=0, max_tokens=9, logprobs=0, prompt_logprobs=0)
    assert_matches_oracle(load_oracle(hybrid), generate(llm, random_prompt(250), params))


@pytest.mark.parametrize(
    "layout",
    [{}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}],
    ids=["alone", "with a stage that has no full layer"],
)
def test_a_prefix_comes_back_from_disk_in_every_group(hybrid, tmp_path, layout):
    pool = {"kv_cache_memory_bytes": 128 * TOKEN_BYTES // (3 if layout else 1)}
    first, branch = random_prompt(200), random_prompt(200)
    branch["prompt_token_ids"][100:] = [5] * 30
    with LLM(hybrid, kv_cache_dir=tmp_path, **pool, **layout) as llm:
        expected = [answer(generate(llm, each)) for each in (branch, first)]
        llm.flush_cache()
        generate(llm, first)
        generate(llm, random_prompt(200, seed=1))
        results = [generate(llm, each) for each in (branch, first)]
        assert llm._frontend.capacity.tokens == 128
    assert [each.num_cached_tokens for each in results] == [96, 192]
    assert list(map(answer, results)) == expected


def test_a_prefix_is_as_long_as_every_group_can_resume():
    engine = make_engine(windows=(None, 4))
    kv, again = engine.scheduler.kv, make_request(1, prompt(41), max_tokens=1)
    engine.add(make_request(0, prompt(41), max_tokens=1))
    first = engine.scheduler.waiting.first()
    run(engine)
    for index, group in (8, 0), (7, 1), (2, 1):  # the last is behind the window, and is not missed
        block = kv.pool.find(first.block_keys[2 * index + group])
        kv.pool.hold(block)
        kv.pool.release(block, keep=False)
    updates = run(engine, again)
    assert (updates[0].num_cached_tokens, output_of(updates, 1)) == (7 * 4, solo_output(again))


@pytest.mark.parametrize(
    ("pattern", "stages", "sizes"),
    [
        ("F" * 30, 1, [30]),
        ("W" * 30, 4, [30]),
        ("WF" * 12, 2, [12, 12]),
        ("WWWWWF" * 8, 1, [8] * 6),
        ("WWWWWF" * 10 + "WW", 1, [8, 8, 9, 9, 9, 9, 10]),
        ("F" * 21 + "W" * 7, 1, [7] * 4),
    ],
    ids=lambda value: str(value)[-8:],
)
def test_groups_are_few_and_of_one_size(hybrid, pattern, stages, sizes):
    windows = [{"W": 8, "F": None}[letter] for letter in pattern]
    spec = with_mixers(describe_model(Config(str(hybrid))).spec, [{"window": w} for w in windows])
    groups = group_layers(spec, stages)
    assert sorted(Counter(groups).values()) == sizes
    assert [group_windows(spec, stages)[group] for group in groups] == windows


def test_layers_that_share_kv_take_no_memory_and_stay_in_one_stage(tmp_path):
    """The last two of its six layers read the KV of the two before them."""
    folder = str(CASES["gemma4_text, with per-layer embeddings and shared KV"].save(tmp_path))
    spec = describe_model(Config(folder)).spec
    groups = group_layers(spec, 1)
    cache_ids = assign_caches(kv_needs(spec), dict(enumerate(groups)))
    places = list(zip(cache_ids.values(), groups, strict=True))
    assert places[4:] == places[2:4]
    assert len(set(places)) == 4
    assert stage_layers(spec, 2) == [range(2), range(2, 6)]
    with pytest.raises(StartupError, match="3 runs of layers that share no KV"):
        describe_model(Config(folder, pipeline_parallel_size=4))


def test_layers_of_different_widths_draw_on_one_pool(hybrid):
    config = Config(str(hybrid), load_format="dummy", block_size=4, max_num_batched_tokens=16)
    model = describe_model(config)
    spec = with_mixers(model.spec, [{}, {}, {"window": None, "kv_heads": 1}] * 2)
    groups, needs = group_layers(spec, 1), spec.cache_needs()
    cache_ids = assign_caches(dict(enumerate(needs)), dict(enumerate(groups))).values()
    assert len(set(zip(cache_ids, groups, strict=True))) == 6 > len(set(cache_ids))

    def updates(**options):
        inline = InlineEngine(replace(config, **options), replace(model, spec=spec), CpuKernels(1))
        request = replace(make_request(0, prompt(300), max_tokens=9), params=PARAMS)
        got = [(each.token_ids, each.logprobs) for each in run(inline.engine, request)]
        return got, inline.engine.executor.capacity.tokens

    tight, tokens = updates(kv_cache_memory_bytes=200 * TOKEN_BYTES)
    assert tokens < 300
    assert tight == updates()[0]
