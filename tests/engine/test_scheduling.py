import random
from collections import Counter

import pytest

from tests.engine.fake_executor import (
    VOCABULARY,
    make_engine,
    make_request,
    output_of,
    run,
    solo_output,
)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def computed_tokens(engine):
    return sum(sum(step.counts) for step in engine.executor.steps)


def check_accounts(engine):
    pool = engine.scheduler.kv.pool
    held = Counter(b for sequence in engine.scheduler.running.values() for b in sequence.blocks)
    assert all(pool.holders(block) == count for block, count in held.items())
    assert pool.num_free == pool.num_blocks - len(held)


def simulate(seed, depth):
    rng = random.Random(seed)
    block_size, blocks = rng.choice([1, 2, 4]), rng.randint(4, 14)
    budget, seqs = rng.choice([1, 3, 7, 64]), rng.randint(1, 6)
    engine = make_engine(blocks, block_size, seqs, budget, depth, caching=rng.random() < 0.8)
    requests, aborted, updates = [], set(), []
    for _ in range(5000):
        if len(requests) == 25 and not engine.busy:
            return engine, requests, aborted, updates
        while len(requests) < 25 and rng.random() < 0.4:
            length = rng.randint(1, blocks * block_size - 1)
            requests.append(
                make_request(
                    len(requests),
                    prompt(length, seed=rng.randrange(3)),  # so that many share a prefix
                    max_tokens=rng.randint(0, blocks * block_size - length),
                    stop=rng.choice([(), (), (0,)]),
                    score=rng.random() < 0.2,
                    salt=rng.choice([b"", b"", b"other"]),
                )
            )
            engine.add(requests[-1])
        if requests and rng.random() < 0.05:
            aborted.add(victim := rng.randrange(len(requests)))
            engine.abort(victim)
        updates += engine.step()
        check_accounts(engine)
    raise AssertionError(f"seed {seed} did not end")


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_random_traffic_on_tiny_pools_ends_with_solo_outputs_and_no_leak(depth):
    preemptions = hits = deepest = 0
    for seed in range(200):
        engine, requests, aborted, updates = simulate(seed, depth)
        pool = engine.scheduler.kv.pool
        assert pool.num_free == pool.num_blocks
        for request in requests:
            own = [update for update in updates if update.id == request.id]
            output, expected = output_of(own, request.id), solo_output(request)
            if request.id in aborted:
                assert output == expected[: len(output)]
                continue
            assert output == expected
            assert [bool(u.finish_reason) for u in own] == [False] * (len(own) - 1) + [True]
            if request.score_prompt:
                scored = [(s.token_ids[0], -s.logprobs[0]) for s in own[0].prompt_logprobs]
                assert scored == [(token, i) for i, token in enumerate(request.prompt[1:])]
            hits += own[0].num_cached_tokens > 0
        preemptions += engine.scheduler.num_preemptions
        deepest = max(deepest, engine.executor.most_in_flight)
    assert min(preemptions, hits) > 100
    assert deepest == depth


def test_running_sequences_decode_while_a_long_prompt_is_chunked():
    engine = make_engine(budget=8)
    engine.add(make_request(0, prompt(3), max_tokens=20))
    engine.step()
    run(engine, make_request(1, prompt(20, seed=1), max_tokens=1))
    assert [step.counts for step in engine.executor.steps[1:5]] == [[1, 7], [1, 7], [1, 6], [1]]


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_no_step_is_wasted_on_a_sequence_whose_last_token_is_in_flight(depth):
    engine = make_engine(depth=depth)
    run(engine, make_request(0, prompt(5), max_tokens=6))
    assert computed_tokens(engine) == 5 + 5


@pytest.mark.parametrize("caching", [True, False])
def test_requests_admitted_together_compute_their_shared_prefix_once(caching):
    engine = make_engine(blocks=14, budget=16, caching=caching)
    run(engine, *(make_request(i, prompt(41), max_tokens=1) for i in range(4)))
    assert computed_tokens(engine) == 40 + 4


@pytest.mark.parametrize(
    ("caching", "salt", "cached"), [(True, b"", 16), (True, b"x", 0), (False, b"", 0)]
)
def test_a_later_request_reuses_all_but_its_last_block(caching, salt, cached):
    engine = make_engine(caching=caching)
    run(engine, make_request(0, prompt(20)))
    assert run(engine, make_request(1, prompt(20), salt=salt))[0].num_cached_tokens == cached


def test_eviction_takes_the_tail_of_the_oldest_prefix():
    engine = make_engine(blocks=10)
    for id_, tokens in enumerate([prompt(16, 1), prompt(16, 2), prompt(12, 3)]):
        run(engine, make_request(id_, tokens, max_tokens=1))
    assert run(engine, make_request(3, prompt(17, 1), max_tokens=1))[0].num_cached_tokens == 12


def test_a_prefix_evicted_while_its_request_waits_is_computed_again():
    engine = make_engine(blocks=10, seqs=1)
    run(engine, make_request(0, prompt(20)))
    queued = make_request(2, prompt(20))
    updates = run(engine, make_request(1, prompt(36, seed=1)), queued)
    assert updates[-1].num_cached_tokens == 0
    assert output_of(updates, 2) == solo_output(queued)


def test_two_prompts_of_most_of_the_pool_take_turns():
    engine = make_engine(blocks=100, budget=16)
    requests = [make_request(i, prompt(280, seed=i), max_tokens=30) for i in range(2)]
    updates = run(engine, *requests)
    assert [output_of(updates, r.id) for r in requests] == list(map(solo_output, requests))
    assert engine.scheduler.num_preemptions == 0


def test_the_newest_is_preempted_and_the_oldest_never_pauses():
    engine = make_engine(blocks=8)
    updates = run(engine, *(make_request(i, prompt(4, seed=i), max_tokens=28) for i in range(3)))
    assert engine.scheduler.num_preemptions > 0
    assert [update.id for update in updates if update.finish_reason] == [0, 1, 2]
    assert all(step.slots[0] == 0 for step in engine.executor.steps[:28])


def test_blocks_with_nothing_to_keep_are_reused_before_untouched_ones():
    engine = make_engine(blocks=1000, caching=False)
    for id_ in range(10):
        run(engine, make_request(id_, prompt(8, seed=id_)))
    assert {block for s in engine.executor.steps for block in s.new_blocks[2::3]} == {0, 1, 2}
