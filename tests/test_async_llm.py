import asyncio
from dataclasses import replace
from itertools import pairwise

import psutil
import pytest

from serve import AsyncLLM, EngineError, SamplingParams
from tests.checkpoints import answer, save_model, save_tokenizer

SEEDED = SamplingParams(seed=3, max_tokens=60, ignore_eos=True, logprobs=2, logit_bias={5: 1.0})
# Far more tokens than a test has time for, so one that ends shows that they were aborted.
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(
        save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=10**6)
    )


@pytest.fixture(scope="module")
def engine(folder):
    with AsyncLLM(folder, max_num_seqs=1) as engine:
        yield engine


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def collect(outputs):
    return [output async for output in outputs]


def test_a_reader_of_the_final_output_gets_no_other(engine, llm):
    generation = engine._service.frontend.prepare("Hello", replace(SEEDED, n=2))
    generation.output_kind = "final"
    [(_, output)] = run(collect(engine._service.tracker.stream([generation])))
    assert answer(output) == answer(llm.generate("Hello", replace(SEEDED, n=2))[0])


def test_streamed_outputs_grow_into_what_llm_returns(engine, llm):
    messages = [{"role": "user", "content": "Hello"}]

    async def both():
        streams = engine.generate("Hello", replace(SEEDED, n=2)), engine.chat(messages, SEEDED)
        return await asyncio.gather(*map(collect, streams))

    generated, chatted = run(both())
    assert answer(generated[-1]) == answer(llm.generate("Hello", replace(SEEDED, n=2))[0])
    assert answer(chatted[-1]) == answer(llm.chat(messages, SEEDED)[0])
    assert [output.finished for output in chatted] == [False] * (len(chatted) - 1) + [True]
    assert all(b.outputs[0].text.startswith(a.outputs[0].text) for a, b in pairwise(chatted))


@pytest.mark.parametrize("how", ["cancel", "close", "abort", "stop string"])
def test_ending_a_stream_frees_the_engines_only_slot(engine, how):
    async def scenario():
        params = replace(ENDLESS, stop="e", min_tokens=50) if how == "stop string" else ENDLESS
        stream = engine.generate("Hello", params, request_id="mine")
        assert (await anext(stream)).request_id == "mine"
        if how == "cancel":
            task = asyncio.create_task(collect(stream))
            await asyncio.sleep(0)
            task.cancel()
        elif how == "close":
            await stream.aclose()
        elif how == "abort":
            await engine.abort("mine")
            assert (await collect(stream))[-1].outputs[0].finish_reason == "abort"
        last = (await collect(engine.generate("Next", SEEDED)))[-1]
        await stream.aclose()
        return last

    assert run(scenario()).finished


def test_a_bad_request_raises_in_its_own_stream(engine):
    with pytest.raises(ValueError, match="token id"):
        run(collect(engine.generate({"prompt_token_ids": [-1]})))
    with pytest.raises(ValueError, match="priority must be an integer"):
        run(collect(engine.generate("Hello", priority=0.5)))


def test_a_start_up_error_in_the_engine_process_reaches_the_caller(folder):
    before = psutil.Process().children()
    with pytest.raises(ValueError, match="one block takes"):
        AsyncLLM(folder, kv_cache_memory_bytes=1)
    assert psutil.Process().children() == before


def test_closing_fails_open_and_later_requests(folder):
    async def scenario():
        async with AsyncLLM(folder) as engine:
            stream = engine.generate("Hello", ENDLESS)
            await anext(stream)
        for outputs in (stream, engine.generate("Hello")):
            with pytest.raises(EngineError, match="closed"):
                await collect(outputs)

    run(scenario())


def test_automatic_request_ids_never_take_a_callers_own(folder):
    async def scenario():
        async with AsyncLLM(folder) as engine:
            mine = engine.generate("Hello", ENDLESS, request_id="5")
            await anext(mine)
            others = [(await collect(engine.generate("Hello")))[-1] for _ in range(8)]
            with pytest.raises(ValueError, match="'5' is in use"):
                await anext(engine.generate("Hello", request_id="5"))
            await engine.abort("5")
            return others, (await collect(mine))[-1]

    others, mine = run(scenario())
    assert len({output.request_id for output in others if output.finished} - {"5"}) == 8
    assert mine.outputs[0].finish_reason == "abort"
