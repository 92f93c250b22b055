"""The request tracker over a scripted engine: one request's cost or failure stays its own."""

import asyncio
import queue
import threading
from collections import Counter
from contextlib import aclosing

import pytest

from serve import EngineError, SamplingParams
from serve.config import Config
from serve.engine.requests import Capacity, TokenLogprobs, Update
from serve.models.description import describe_model
from serve.text.frontend import Frontend
from serve.text.generation import Generation
from serve.text.tokenizer import Tokenizer
from serve.tracker import RequestTracker
from tests.checkpoints import answer, random_prompt, save_model, save_tokenizer

PATIENCE = 60  # seconds; only a failing test waits


class ScriptedEngine:
    """Returns the steps that a test gives it."""

    failure = None

    def __init__(self):
        self.steps, self.added, self.aborted = queue.SimpleQueue(), queue.SimpleQueue(), []
        self.threads = set()  # that have added or aborted

    def add(self, requests):
        self.threads.add(threading.current_thread())
        self.added.put(requests)

    def abort(self, ids):
        self.threads.add(threading.current_thread())
        self.aborted += ids

    def poll(self):
        while callable(step := self.steps.get()):
            step()
        if step is None:
            raise EngineError(self.failure)
        return step

    async def run(self, *steps):
        """Returns when the poller has been through them."""
        done = threading.Event()
        for step in (*steps, done.set):
            self.steps.put(step)
        assert await asyncio.to_thread(done.wait, PATIENCE)


class Endings(Counter):
    """An observer that counts finish reasons."""

    def submitted(self, requests):
        pass

    def advanced(self, update):
        pass

    def finished(self, sequence_id, reason):
        self[reason] += 1


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=10**4)
    config = Config(str(save_tokenizer(folder)))
    return Frontend(config, describe_model(config), Tokenizer(folder), Capacity(1000, 16, 4, 64))


@pytest.fixture
def engine():
    return ScriptedEngine()


@pytest.fixture
def tracker(engine):
    tracker = RequestTracker(engine)
    tracker.observers.append(Endings())
    poller = threading.Thread(target=tracker.poll_forever, daemon=True)
    poller.start()
    yield tracker
    engine.steps.put(None)
    poller.join()


@pytest.fixture
def begin(frontend, engine, tracker):
    """Opens a stream. Returns its first sequence's id, its first output to await, and itself."""

    async def begin(prompt="Hello", kind="delta", **params):
        params = SamplingParams(**params)
        generations = await frontend.prepare_async([prompt], params, output_kind=kind)
        stream = tracker.stream(generations)
        first = asyncio.ensure_future(anext(stream))
        requests = await asyncio.to_thread(engine.added.get, timeout=PATIENCE)
        return requests[0].id, first, stream

    return begin


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def scores(token):
    return TokenLogprobs([token, *range(40, 60)], [-1.0] * 21, 30)


def test_streams_go_on_while_the_logprobs_of_a_long_prompt_are_built(
    frontend, engine, begin, monkeypatch
):
    prompt, decode = random_prompt(8000), frontend.tokenizer.decode
    decodes, stuck, go_on = Counter(), threading.Event(), threading.Event()

    def counted(ids):
        decodes[threading.current_thread()] += 1
        if decodes.total() == 1000:  # well into the prompt
            stuck.set()
            assert go_on.wait(PATIENCE)
        return "x" if stuck.is_set() else decode(ids)

    monkeypatch.setattr(frontend.tokenizer, "decode", counted)

    async def scenario():
        costly, scored, _ = await begin(prompt, prompt_logprobs=20)
        steady, first, stream = await begin()
        entries = list(map(scores, prompt["prompt_token_ids"][1:]))
        await engine.run(
            [Update(costly, [5], None, 0, None, entries), Update(steady, [6], None, 0)]
        )
        assert await asyncio.to_thread(stuck.wait, PATIENCE)
        tokens = (await first)[1].outputs[0].token_ids
        for token in range(7, 17):
            await engine.run([Update(costly, [5], None, 0), Update(steady, [token], None, 0)])
            tokens += (await anext(stream))[1].outputs[0].token_ids
        assert (tokens, scored.done()) == (list(range(6, 17)), False)
        go_on.set()
        return (await scored)[1]

    assert len(run(scenario()).prompt_logprobs) == 8000
    assert decodes.total() > 8000 * 21
    assert threading.current_thread() not in decodes.keys() | engine.threads  # it ran the loop


def test_the_poller_itself_serves_ordinary_streams(engine, begin, monkeypatch):
    threads, apply = set(), Generation.apply

    def noted(generation, update):
        threads.add(threading.current_thread())
        return apply(generation, update)

    monkeypatch.setattr(Generation, "apply", noted)

    async def scenario():
        streams = [await begin(logprobs=20) for _ in range(20)]
        step = [Update(id_, [5], None, 0, [scores(5)]) for id_, _, _ in streams]
        await engine.run(step, step, lambda: threads.add(threading.current_thread()))
        await asyncio.gather(*(first for _, first, _ in streams))

    run(scenario())
    assert len(threads) == 1


@pytest.mark.parametrize("kind", ["delta", "cumulative"])
def test_a_slow_reader_finds_one_output_that_misses_nothing(frontend, engine, begin, kind):
    text = "The quick 访问 fox"
    tokens = frontend.tokenizer.encode(text, add_special_tokens=False)

    async def scenario():
        id_, first, stream = await begin(kind=kind, logprobs=20, stop="fox!")
        steps = [[Update(id_, [token], None, 0, [scores(token)])] for token in tokens]
        await engine.run(steps[0])
        await first
        await engine.run(*steps[1:], [Update(id_, [], "length", 0)])
        return [output.outputs[0] for _, output in [await first, *[each async for each in stream]]]

    first, last = run(scenario())
    assert first.token_ids == tokens[:1]
    read = [first, last] if kind == "delta" else [last]
    assert "".join(each.text for each in read) == text
    assert [token for each in read for token in each.token_ids] == tokens
    assert sum(len(each.logprobs) for each in read) == len(tokens)


@pytest.mark.parametrize("tokens", [[13], [13] * 1000], ids=["in line", "in the background"])
def test_an_exception_in_one_generation_fails_that_stream_alone(
    engine, tracker, begin, monkeypatch, tokens
):
    apply = Generation.apply
    monkeypatch.setattr(
        Generation, "apply", lambda self, u: 1 / 0 if 13 in u.token_ids else apply(self, u)
    )

    async def scenario():
        unlucky, failing, _ = await begin(n=2)
        other, first, stream = await begin()
        await engine.run([Update(unlucky, tokens, None, 0), Update(other, [5], None, 0)])
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            await failing
        await first
        await engine.run([Update(other, [6], "length", 0)])
        async with aclosing(stream):
            assert (await anext(stream))[1].finished
        assert engine.aborted == [unlucky, unlucky + 1]

    run(scenario())
    assert tracker.observers[0] == {"error": 2, "length": 1}


def test_an_exception_in_one_generation_fails_that_prompt_of_llm_alone(llm, monkeypatch):
    params, apply = SamplingParams(seed=1, ignore_eos=True), Generation.apply
    [expected] = llm.generate("Hello", params, use_tqdm=False)
    monkeypatch.setattr(
        Generation,
        "apply",
        lambda self, update: 1 / 0 if self.requests[0].prompt == [13] else apply(self, update),
    )
    failed, passed = llm.generate([{"prompt_token_ids": [13]}, "Hello"], params, use_tqdm=False)
    assert (failed.finished, failed.outputs[0].finish_reason) == (True, "error")
    assert answer(passed) == answer(expected)


def test_the_prompts_of_a_call_have_one_caller_and_share_their_parameters(frontend):
    params = SamplingParams(n=2, stop_token_ids=[9])
    first, second = (
        [
            each
            for generation in frontend.prepare_many(["a", "b"], params)
            for each in generation.requests
        ]
        for _ in range(2)
    )
    assert len({(r.caller, id(r.params), id(r.stop_token_ids)) for r in first}) == 1
    assert len({id(request.prompt) for request in first}) == 2
    assert first[0].caller != second[0].caller


def test_a_long_salt_is_not_copied_for_each_prompt_and_still_tells_users_apart(frontend):
    def salt(text):
        return frontend.prepare({"prompt": "a", "cache_salt": text}, None).requests[0].cache_salt

    long = "s" * 10**6
    assert salt(long + "1") == salt(long + "1") != salt(long + "2")
    assert len(salt(long)) < 200
