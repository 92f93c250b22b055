"""KV beyond the pool: in the tiers below it, and behind a window."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from serve import LLM, SamplingParams
from serve.core import engine_core
from serve.engine.cache.disk_tier import DiskTier
from serve.workers import code_digest
from tests.checkpoints import answer, load_oracle, random_prompt, save_model

PROMPT = random_prompt(200)
PARAMS = SamplingParams(seed=1, max_tokens=8, ignore_eos=True, logprobs=2)
BLOCK_BYTES = 16 * 2 * 2 * 2 * (12 * 2 + 4)  # with the scales of int16


def generate(llm, prompt=PROMPT, params=PARAMS):
    return llm.generate(prompt, params, use_tqdm=False)[0]


def after_restart(model, folder, **options):
    with LLM(model, kv_cache_dir=folder, **options) as llm:
        result = generate(llm)
    return result.num_cached_tokens, answer(result)


@pytest.fixture(scope="module")
def expected(llm):
    return answer(generate(llm))


@pytest.mark.parametrize(
    "options",
    [{}, {"kv_cache_dtype": "int8"}, {"kernels": "reference"}, {"block_size": 5}],
    ids=str,
)
def test_an_evicted_prefix_comes_back_from_memory(tiny, options):
    llm = LLM(tiny, kv_cache_memory_bytes=20 * BLOCK_BYTES, kv_offloading_size=0.1, **options)
    first = generate(llm)
    for seed in range(1, 4):
        generate(llm, random_prompt(200, seed))
    again = generate(llm)
    assert (again.num_cached_tokens >= 192, answer(again)) == (True, answer(first))
    assert (
        llm._backend.engine.scheduler.kv.pool.num_blocks * 16 < 4 * 200 or "block_size" in options
    )


def test_a_prefix_outlasts_a_restart_unless_something_that_shapes_it_changes(
    tiny, tmp_path, expected, edited
):
    assert after_restart(tiny, tmp_path) == (0, expected)
    assert after_restart(tiny, tmp_path) == (192, expected)
    for options in (
        {"kv_cache_dtype": "float32"},
        {"dtype": "bfloat16"},
        {"quantization": "int8"},
        {"kernels": "reference"},
        {"attention_window": 64},
    ):
        assert after_restart(tiny, tmp_path, **options)[0] == 0
    assert after_restart(edited(rms_norm_eps=0.1), tmp_path)[0] == 0


@pytest.mark.parametrize("changed", ["models/layers/attention.py", "kernels/cpu/_rebuilt.so"])
def test_a_change_of_layers_or_kernels_misses_by_itself(tiny, tmp_path, monkeypatch, changed):
    package = shutil.copytree(code_digest._PACKAGE, tmp_path / "serve")
    after_restart(tiny, tmp_path)
    monkeypatch.setattr(code_digest, "_PACKAGE", package)
    monkeypatch.setattr(engine_core, "code_digest", code_digest.code_digest.__wrapped__)
    assert after_restart(tiny, tmp_path)[0] == 192
    with (package / changed).open("a") as file:
        file.write("#")
    assert after_restart(tiny, tmp_path)[0] == 0


def test_a_folder_of_the_first_release_gives_clean_misses_and_goes_on_serving(tiny, tmp_path):
    """With these options and prompt, that release wrote it and then found 12 tokens in it."""
    options = {"load_format": "dummy", "kernels": "reference", "block_size": 4}
    prompt, release = (
        {"prompt_token_ids": list(range(2, 15))},
        Path(__file__).parent / "released_kv",
    )
    folder = shutil.copytree(release / "lockstep-kv-0", tmp_path / "lockstep-kv-0")
    old = {file: file.read_bytes() for file in folder.iterdir()}
    fresh = answer(generate(LLM(tiny, **options), prompt))
    for cached in 0, 12:
        with LLM(tiny, kv_cache_dir=tmp_path, **options) as llm:
            result = generate(llm, prompt)
        assert (result.num_cached_tokens, answer(result)) == (cached, fresh)

    # Only the identity differs: the keys and the format are the same, and the old files are whole.
    keys = {bytes.fromhex(file.stem[33:]): data[12:] for file, data in old.items()}
    assert all(len(list(folder.glob(f"*{key.hex()}.kv"))) == 2 for key in keys)
    tier = DiskTier(folder, 10**6, (release / "identity.txt").read_text().strip())
    assert [tier.get(key) for key in keys] == list(keys.values())
    assert len(keys) == 3


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:99] + data[:-99]])
def test_a_damaged_block_is_computed_again_and_replaced(tiny, tmp_path, expected, damage):
    after_restart(tiny, tmp_path)
    victim = sorted(tmp_path.glob("*/*.kv"))[5]
    victim.write_bytes(damage(victim.read_bytes()))
    cached, output = after_restart(tiny, tmp_path)
    assert (cached < 192, output) == (True, expected)
    assert after_restart(tiny, tmp_path) == (192, expected)


def test_a_folder_that_fills_up_keeps_the_head_of_a_prefix(tiny, tmp_path, expected):
    size = {"kv_offloading_size": 5.1 * BLOCK_BYTES / 2**30}
    after_restart(tiny, tmp_path, **size)
    assert after_restart(tiny, tmp_path, **size) == (80, expected)
    assert len(list(tmp_path.glob("*/*"))) == 5


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))", 0),
        ("pathlib.Path.rename = lambda file, _: (os.truncate(file, 99), os.kill(0, 9))", -9),
    ],
    ids=["no room", "killed in a write"],
)
def test_a_failed_write_fails_no_request_then_or_later(tiny, tmp_path, expected, fault, code):
    pool = 16 * BLOCK_BYTES
    script = f"""
import os, pathlib, resource, serve
llm = serve.LLM({str(tiny)!r}, kv_cache_dir={str(tmp_path)!r}, kv_cache_memory_bytes={pool})
{fault}
llm.generate([{PROMPT}, {random_prompt(200, 1)}], use_tqdm=False)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, process_group=0)
    assert done.returncode == code, done.stderr
    assert bool(list(tmp_path.glob("*/*"))) == bool(code)
    assert after_restart(tiny, tmp_path) == (0, expected)
    assert {os.path.splitext(file)[1] for file in tmp_path.glob("*/*")} == {".kv"}


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("mistral", {"sliding_window": 21}, {}),
        ("llama", {}, {"attention_window": 21, "attention_sinks": 6}),
        ("llama", {}, {"attention_window": 21, "attention_sinks": 6, "kernels": "reference"}),
    ],
)
def test_a_windowed_sequence_ten_times_the_pool_matches_a_masked_reference(
    tmp_path, family, config, options
):
    folder = save_model(tmp_path, family, **config)
    pool = {"block_size": 4, "kv_cache_dtype": "float32", "kv_cache_memory_bytes": 10 * 1536}
    llm = LLM(folder, **pool, **options)
    params = SamplingParams(seed=0, max_tokens=100, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    result = generate(llm, random_prompt(300), params)
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    assert len(tokens) == 10 * llm._frontend.capacity.tokens

    query, key = torch.arange(len(tokens))[:, None], torch.arange(len(tokens))
    seen = (key <= query) & ((key > query - 21) | (key < options.get("attention_sinks", 0)))
    with torch.inference_mode():
        logits = load_oracle(folder)(torch.tensor([tokens]), seen[None, None]).logits[0]
    wanted = logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()
    entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    got = [entry[token].logprob for entry, token in zip(entries, tokens[1:], strict=True)]
    assert got == pytest.approx(wanted, abs=1e-3)
