"""Who gets the next slot: callers take turns, urgency preempts, and nobody starves."""

import asyncio
from itertools import count

import pytest

from serve import AsyncLLM, SamplingParams
from tests.engine.fake_executor import (
    ADAPTERS,
    make_engine,
    make_request,
    output_of,
    run,
    solo_output,
)
from tests.engine.test_scheduling import computed_tokens, prompt


def admitted(engine):
    return [each.request.id for step in engine.executor.steps for each in step.admissions]


def add_many(engine, ids, **fields):
    requests = [make_request(id_, prompt(4, seed=id_), **fields) for id_ in ids]
    for request in requests:
        engine.add(request)
    return requests


def steps(engine, number):
    return [update for _ in range(number) for update in engine.step()]


def test_a_new_caller_gets_the_next_free_slot_beside_2000_prompts():
    engine = make_engine(seqs=4)
    add_many(engine, range(2000), caller=1)
    steps(engine, 10)
    started = len(admitted(engine))
    add_many(engine, [2000], caller=2)
    steps(engine, 10)
    assert admitted(engine)[started : started + 2] == [2000, started]
    assert engine.stats.preemptions == 0


def test_slots_go_round_the_callers_and_each_keeps_its_order():
    engine = make_engine(seqs=1)
    for caller, size in enumerate([4, 2, 3]):
        add_many(engine, range(10 * caller, 10 * caller + size), caller=caller)
    run(engine)
    assert admitted(engine) == [0, 10, 20, 1, 11, 21, 2, 22, 3]


def test_one_caller_keeps_its_order_however_it_adds_and_aborts():
    engine = make_engine(seqs=2)
    for start in range(0, 30, 5):
        add_many(engine, range(start, start + 5))
        engine.abort(start + 4)
        steps(engine, 3)
    run(engine)
    assert admitted(engine) == [id_ for id_ in range(30) if id_ % 5 != 4]


def test_an_endless_stream_of_new_callers_does_not_starve_a_large_one():
    engine, ids = make_engine(seqs=1), count(100)
    add_many(engine, range(4), caller=0, max_tokens=1)
    for _ in range(100):
        for id_ in next(ids), next(ids):  # twice as many as are served
            add_many(engine, [id_], caller=id_, max_tokens=1)
        engine.step()
    assert set(range(4)) < set(admitted(engine))


def test_shorter_prompts_of_other_callers_pass_a_long_one_and_then_never_pause():
    engine, lengths = make_engine(blocks=400, budget=16), {0: 900, 1: 300, 2: 12}
    requests = [make_request(i, prompt(n, seed=i), 20, caller=i) for i, n in lengths.items()]
    for request in requests:
        engine.add(request)
        engine.step()
    by_step = [engine.step() for _ in range(90)]
    ids = [{update.id for update in updates} for updates in by_step]
    assert ids[:21] == [{2}] * 20 + [set()]
    assert 1 in ids[45]
    assert {sum(step.counts) for step in engine.executor.steps[:75]} == {16}
    updates = [update for updates in by_step for update in updates] + run(engine)
    assert [output_of(updates, each.id) for each in requests] == list(map(solo_output, requests))


@pytest.mark.parametrize(
    ("length", "fields", "passes"),
    [
        (150, {"caller": 1}, False),
        (4, {"caller": 0}, False),
        (4, {"caller": 1, "priority": 1}, False),
        (150, {"caller": 1, "salt": b"cached"}, True),
    ],
)
def test_only_a_prompt_with_far_less_to_compute_passes_another(length, fields, passes):
    engine = make_engine(blocks=400, budget=16)
    run(engine, make_request(9, prompt(150, seed=1), salt=b"cached"))
    first, second = make_request(0, prompt(200)), make_request(1, prompt(length, seed=1), **fields)
    assert run(engine, first, second)[0].id == passes


def test_a_long_prompt_keeps_half_of_each_step_from_endless_short_ones():
    engine, updates = make_engine(blocks=400, budget=16), []
    engine.add(make_request(0, prompt(400), max_tokens=1))
    for id_ in range(1, 400 // 8 + 1):
        for each in 2 * id_, 2 * id_ + 1:
            engine.add(make_request(each, prompt(8, seed=each), max_tokens=1, caller=each))
        updates += engine.step()
    assert output_of(updates, 0)
    assert len(updates) > 40


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    "scarce", [{"seqs": 4}, {"blocks": 24}, {"budget": 4}], ids=["slots", "blocks", "tokens"]
)
def test_a_more_urgent_request_preempts_at_once_and_changes_no_output(scarce, depth):
    engine = make_engine(depth=depth, **scarce)
    requests = add_many(engine, range(4), max_tokens=60)
    updates = steps(engine, 16)
    assert (engine.stats.running, engine.stats.preemptions) == (4, 0)
    engine.add(urgent := make_request(9, prompt(30, seed=9), priority=-100))
    updates += steps(engine, 1 + ("blocks" in scarce))  # the others may take a block first
    assert admitted(engine)[4] == 9
    assert 1 <= engine.stats.preemptions <= 1 + ("blocks" in scarce)
    updates += run(engine)
    for request in *requests, urgent:
        assert output_of(updates, request.id) == solo_output(request)


@pytest.mark.parametrize(("seqs", "priority"), [(4, 0), (4, 1), (5, -1)])
def test_nothing_is_preempted_for_an_equal_or_if_there_is_room(seqs, priority):
    engine = make_engine(seqs=seqs)
    add_many(engine, range(4), max_tokens=20)
    steps(engine, 3)
    run(engine, make_request(9, prompt(4), priority=priority))
    assert engine.stats.preemptions == 0


def test_an_urgent_request_passes_a_long_prompt_which_loses_no_work():
    engine = make_engine(budget=8)
    engine.add(make_request(0, prompt(200), max_tokens=1))
    steps(engine, 5)
    engine.add(make_request(1, prompt(4, seed=1), max_tokens=1, priority=-1))
    assert [update.id for update in engine.step()] == [1]
    run(engine)
    assert computed_tokens(engine) == 204


def test_when_blocks_run_out_the_less_urgent_gives_way_though_it_is_older():
    engine = make_engine(blocks=8)
    add_many(engine, [0], max_tokens=28)
    engine.step()
    updates = run(engine, make_request(1, prompt(4, seed=1), max_tokens=28, priority=-1))
    assert [update.id for update in updates if update.finish_reason] == [1, 0]
    assert admitted(engine) == [0, 1, 0]


@pytest.mark.parametrize("seqs", [1, 4])
@pytest.mark.parametrize("pause", [0, 1], ids=["a flood", "preempted in each lull"])
def test_endless_urgent_requests_starve_nobody(seqs, pause):
    """Without a prefix cache, a prompt that is preempted again and again would never end."""
    engine, ids = make_engine(seqs=seqs, budget=8, caching=False), count(100)
    patient = [make_request(i, prompt(40, seed=i), priority=i) for i in range(3)]
    for request in patient:
        engine.add(request)
    updates = []
    for _ in range(200):
        for id_ in [next(ids) for _ in range(1 if pause else 3)]:
            add_many(engine, [id_], max_tokens=1, priority=-id_, caller=id_)
        updates += steps(engine, 1 + pause)
        assert sum(each.priority < -(10**6) for each in engine.scheduler.running.values()) <= 1
    assert [output_of(updates, each.id) for each in patient] == list(map(solo_output, patient))
    assert sum(update.id >= 100 for update in updates) > 150


def test_through_the_api_a_second_call_does_not_wait_for_all_the_samples_of_the_first(tiny):
    async def main():
        async with AsyncLLM(tiny, max_num_seqs=2) as llm:
            params = SamplingParams(n=100, max_tokens=400, ignore_eos=True)
            large = llm.generate("Hello", params)
            await anext(large)
            async for _ in llm.generate("Hello", SamplingParams(max_tokens=1)):
                pass
            so_far = await anext(large)
            await large.aclose()
        return sum(bool(sample.finish_reason) for sample in so_far.outputs)

    assert asyncio.run(main()) < 50


def test_only_requests_without_an_adapter_pass_one_that_waits_for_an_adapter_s_slot():
    engine = make_engine(adapters=1)
    add_many(engine, [0], adapter=ADAPTERS[0], max_tokens=9)
    add_many(engine, [1], priority=5, max_tokens=30)
    steps(engine, 2)
    for id_, adapter in (2, ADAPTERS[1]), (3, ADAPTERS[0]), (4, None):
        add_many(engine, [id_], adapter=adapter, caller=id_)
    run(engine)
    assert admitted(engine) == [0, 1, 4, 2, 3]
    assert engine.stats.preemptions == 0


def test_an_urgent_request_takes_an_adapter_s_slot_and_stops_nobody_else():
    engine = make_engine(adapters=1)
    add_many(engine, [0, 1], adapter=ADAPTERS[0], max_tokens=30)
    add_many(engine, [2], priority=5, max_tokens=30)
    steps(engine, 2)
    add_many(engine, [3], adapter=ADAPTERS[1], priority=-1)
    run(engine)
    assert admitted(engine) == [0, 1, 2, 3, 0, 1]
