"""Weights that change while serving."""

import asyncio
import shutil
import weakref
from pathlib import Path

import psutil
import pytest
import torch

from serve import LLM, AsyncLLM, EngineError, SamplingParams
from tests.checkpoints import answer, load_oracle, random_prompt, save_model, shaken_copy
from tests.processes import workers
from tests.streams import begun_and_paused, last

PROMPT = random_prompt(70)
PARAMS = SamplingParams(seed=2, max_tokens=12, ignore_eos=True, logprobs=2)
LONG = SamplingParams(seed=2, max_tokens=400, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def other(tiny, tmp_path_factory):
    return shaken_copy(tiny, tmp_path_factory.mktemp("other"))


@pytest.fixture(scope="module")
def shared_engine(tiny):
    with AsyncLLM(tiny) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine, tiny):
    asyncio.run(shared_engine.update_weights_from_disk(tiny, "old"))
    return shared_engine


def generate(llm):
    return llm.generate(PROMPT, PARAMS, use_tqdm=False)[0]


def begin(engine, count, mode):
    return begun_and_paused(engine, [random_prompt(20, seed) for seed in range(count)], LONG, mode)


def logprobs(output, first=0, end=None):
    pairs = list(zip(output.logprobs, output.token_ids, strict=True))
    return [entry[token].logprob for entry, token in pairs[first:end]]


def scored(llm, result, first=0, end=None):
    tokens = result.outputs[0].token_ids
    whole = {"prompt_token_ids": result.prompt_token_ids + tokens}
    [again] = llm.generate(whole, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    pairs = list(zip(again.prompt_logprobs[-len(tokens) :], tokens, strict=True))
    return [entry[token].logprob for entry, token in pairs[first:end]]


def test_after_an_update_no_tier_gives_old_kv_and_output_is_a_fresh_engines(tiny, other, tmp_path):
    pool = {"kv_cache_memory_bytes": 6 * 3584}
    for tier in {"kv_offloading_size": 0.1}, {"kv_cache_dir": tmp_path}:
        llm = LLM(tiny, **pool, **tier)
        old = generate(llm)
        llm.generate(random_prompt(80, seed=1), PARAMS, use_tqdm=False)
        assert generate(llm).num_cached_tokens == 64
        assert llm.update_weights_from_disk(other) == "1"
        new = generate(llm)
        assert answer(old) != answer(new) == answer(generate(LLM(other)))
        assert (new.num_cached_tokens, new.outputs[0].weight_versions) == (0, [("1", 0)])
        llm.generate(random_prompt(80, seed=1), PARAMS, use_tqdm=False)
        llm.flush_cache()
        assert generate(llm).num_cached_tokens == 0


def test_open_streams_keep_their_tokens_and_say_which_weights_made_them(engine, llm, other):
    async def scenario():
        streams = await begin(engine, 16, "in_place")
        await engine.update_weights_from_disk(other, "new")
        await engine.continue_generation()
        return await asyncio.gather(*map(last, streams))

    fresh = LLM(other)
    for result in asyncio.run(scenario()):
        output = result.outputs[0]
        (before, _), (after, switch) = output.weight_versions
        assert (before, after, len(output.token_ids)) == ("old", "new", 400)
        assert logprobs(output, 0, switch) == scored(llm, result, 0, switch)
        assert logprobs(output, switch) == scored(fresh, result, switch)


@pytest.mark.parametrize(
    ("mode", "running", "waiting"), [("abort", 0, 0), ("retract", 0, 2), ("in_place", 2, 0)]
)
def test_a_pause_ends_requests_or_holds_them(engine, llm, mode, running, waiting):
    async def scenario():
        streams = await begin(engine, 2, mode)
        await engine.pause_generation("in_place")  # by its end, any aborts have been counted
        stats = engine._service.stats
        assert (stats.running, stats.waiting) == (running, waiting)
        assert bool(stats.blocks_used) == bool(running)
        await engine.release_memory_occupation()
        await engine.continue_generation()
        assert engine._service.stats.running == 0
        await engine.resume_memory_occupation()
        return (await asyncio.gather(*map(last, streams)))[0].outputs[0]

    output = asyncio.run(scenario())
    expected = llm.generate(random_prompt(20), LONG, use_tqdm=False)[0].outputs[0]
    assert output.finish_reason == ("abort" if mode == "abort" else "length")
    assert output.logprobs == expected.logprobs[: len(output.token_ids)]


def test_a_bad_checkpoint_leaves_the_old_weights_serving(engine, tiny, llm, tmp_path):
    truncated = shaken_copy(tiny, tmp_path / "truncated")
    (truncated / "model.safetensors").write_bytes(b"\x10" + bytes(9))
    refusals = {
        truncated: "truncated or damaged",
        shaken_copy(
            tiny, tmp_path / "cut", drop="model.norm.weight"
        ): "lacks the tensor model.norm",
        shaken_copy(tiny, tmp_path / "nan", change=lambda _, t: t / 0): "holds NaN or infinity",
        save_model(tmp_path / "wider", intermediate_size=108): "its inner_size differs",
        tmp_path: "has no config.json",
    }
    for folder, message in refusals.items():
        with pytest.raises(ValueError, match=f"not changed.*{message}"):
            asyncio.run(engine.update_weights_from_disk(folder))
    for tensors, message in [
        ({"model.norm.weight": torch.ones(3)}, "has shape"),
        ({"model.nrom.weight": torch.ones(72)}, "model.nrom.weight"),
        ({"model.norm.weight": [1]}, "Give one or more tensors"),
    ]:
        with pytest.raises(ValueError, match=message):
            asyncio.run(engine.update_weights_from_tensor(tensors))
    assert answer(asyncio.run(last(engine.generate(PROMPT, PARAMS)))) == answer(generate(llm))


@pytest.mark.parametrize(
    ("family", "config"), [("mixtral", {}), ("llama", {"tie_word_embeddings": True})]
)
def test_a_trainers_tensors_may_come_whole_or_in_buckets(tmp_path, family, config):
    start = save_model(tmp_path / "start", family, **config)
    end = shaken_copy(start, tmp_path / "end")
    expected, llm = answer(generate(LLM(end))), LLM(start)
    tensors = list(load_oracle(end).named_parameters())
    for first in range(0, len(tensors), 5):
        llm.update_weights_from_tensor(tensors[first : first + 5])
    assert answer(generate(llm)) == expected
    llm.update_weights_from_tensor(load_oracle(start).state_dict())
    assert answer(generate(llm)) == answer(generate(LLM(start)))
    [patch] = llm._rollouts.state.model.weights.patches
    assert list(Path(patch).parent.iterdir()) == [Path(patch)]


def test_released_memory_is_let_go_of_and_comes_back(tiny):
    llm = LLM(tiny)
    expected = answer(generate(llm))
    worker = llm._backend.engine.executor
    cache, weight = weakref.ref(worker._runner), weakref.ref(worker._model.decoder.head.norm.weight)
    llm.release_memory_occupation(["kv_cache"])
    assert (cache(), weight() is None) == (None, False)
    llm.release_memory_occupation()
    assert weight() is None
    llm.resume_memory_occupation(["weights"])
    with pytest.raises(EngineError, match="released"):
        generate(llm)
    llm.resume_memory_occupation(["kv_cache"])
    assert answer(generate(llm)) == expected


def test_resuming_too_early_is_refused_and_the_released_tags_are_enough(tiny, monkeypatch):
    llm = LLM(tiny)
    expected = answer(generate(llm))
    llm.release_memory_occupation(["weights"])
    with monkeypatch.context() as patch:
        patch.setattr("serve.workers.memory.available_memory", lambda: 1000)
        with pytest.raises(ValueError, match=r"still released\. The weights need"):
            llm.resume_memory_occupation(["weights"])
    llm.resume_memory_occupation(["weights"])
    assert answer(generate(llm)) == expected


def test_a_new_tied_embedding_replaces_a_stored_head_too(tmp_path):
    start = save_model(tmp_path / "start", tie_word_embeddings=True)
    end = shaken_copy(start, tmp_path / "end")
    llm = LLM(start)
    llm.update_weights_from_tensor(load_oracle(start).state_dict())
    llm.update_weights_from_tensor(load_oracle(end).named_parameters())
    assert answer(generate(llm)) == answer(generate(LLM(end)))


def test_weights_that_overflow_the_served_precision_are_refused(tiny):
    huge = {"lm_head.weight": torch.full((331, 72), 1e6)}
    with pytest.raises(ValueError, match=r"lm_head\.weight holds NaN or infinity"):
        LLM(tiny, dtype="float16").update_weights_from_tensor(huge)


def held_files(folder):
    """Those that this process has open under a folder, whether or not they are deleted."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    return [name for link in links if (name := str(link.readlink())).startswith(f"{folder}/")]


@pytest.mark.parametrize("overwritten", [False, True], ids=["deleted", "overwritten"])
def test_weights_outlive_their_folder(engine, tiny, other, tmp_path, overwritten):
    async def scenario():
        folder = shutil.copytree(other, tmp_path / "step")
        await engine.update_weights_from_disk(folder)
        load_oracle(tiny).save_pretrained(folder) if overwritten else shutil.rmtree(folder)
        await engine.release_memory_occupation()
        await engine.resume_memory_occupation()
        assert answer(await last(engine.generate(PROMPT, PARAMS))) == expected
        if not overwritten:
            workers()[-1].kill()
            assert answer(await last(engine.generate(PROMPT, PARAMS))) == expected
        assert len(held_files(tmp_path)) == 1
        await engine.update_weights_from_disk(tiny)
        assert not held_files(tmp_path)

    expected = answer(generate(LLM(other)))
    asyncio.run(scenario())


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_the_first_weights_outlive_their_folder_too_until_the_engine_closes(tiny, tmp_path, name):
    folder = shutil.copytree(tiny, tmp_path / "first")
    if name.endswith(".bin"):
        torch.save(load_oracle(tiny).state_dict(), folder / name)
        (folder / "model.safetensors").unlink()
    with LLM(folder) as llm:
        expected = answer(generate(llm))
        shutil.rmtree(folder)
        llm.release_memory_occupation()
        llm.resume_memory_occupation()
        assert answer(generate(llm)) == expected
    assert not held_files(tmp_path)


def test_an_update_from_a_network_filesystem_is_copied(tiny, other, tmp_path, monkeypatch):
    folder, scratch = shutil.copytree(other, tmp_path / "nfs" / "step"), tmp_path / "scratch"
    scratch.mkdir()
    mounts = psutil.disk_partitions(all=True)
    mounts.append(mounts[0]._replace(mountpoint=str(folder.parent), fstype="nfs4"))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with LLM(tiny) as llm:
        llm.update_weights_from_disk(folder)
        (folder / "model.safetensors").write_bytes(b"")  # an open file would be lost too
        llm.release_memory_occupation()
        llm.resume_memory_occupation()
        assert answer(generate(llm)) == answer(generate(LLM(other)))
        assert (len(held_files(scratch)), list(scratch.iterdir())) == (1, [])
    assert not held_files(tmp_path)
