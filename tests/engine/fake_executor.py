"""An executor whose KV cache holds hashes, so that any wrong block changes the output."""

import zlib

from serve import SamplingParams
from serve.engine.loop import Engine
from serve.engine.requests import Capacity, Request, TokenLogprobs
from serve.engine.steps import StepResult

VOCABULARY = 5


def digest(tokens):
    return zlib.crc32(bytes(tokens))


def next_token(tokens, seed):
    return zlib.crc32(f"{digest(tokens)} {seed}".encode()) % VOCABULARY


def make_request(id_, prompt, max_tokens=4, stop=(), score=False, salt=b""):
    params = SamplingParams()
    return Request(id_, prompt, params, id_, max_tokens, frozenset(stop), score, False, salt)


def solo_output(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens, request.seed))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class FakeExecutor:
    def __init__(self, capacity, depth):
        self.capacity, self.depth = capacity, depth
        self.engine = None
        self.steps = []
        self.in_flight = self.most_in_flight = 0
        self._cache, self._tables, self._tokens, self._requests = {}, {}, {}, {}

    def submit(self, step):
        assert 0 < sum(step.counts) <= self.capacity.max_num_batched_tokens
        assert len(set(step.slots)) == len(step.slots)
        self.steps.append(step)
        self._take_changes(step)
        runs = [
            (slot, range(start, start + count))
            for slot, start, count in zip(step.slots, step.starts, step.counts, strict=True)
        ]
        self._write(runs)
        for slot, run in runs:
            for position in range(run.stop):
                assert self._cache[self._cell(slot, position)] == self._content(slot, position)
        scores = [self._score(*runs[entry]) for entry in step.scored]
        tokens = [self._sample(*runs[entry]) for entry in step.sampled]
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)

        def wait():
            self.in_flight -= 1
            return StepResult(tokens, {}, scores)

        return wait

    def _take_changes(self, step):
        for admission in step.admissions:
            self._requests[admission.slot] = admission.request
            self._tokens[admission.slot] = admission.request.prompt + admission.output
            self._tables[admission.slot] = {}
        for i in range(0, len(step.new_blocks), 3):
            slot, index, block = step.new_blocks[i : i + 3]
            assert 0 <= block < self.capacity.num_blocks
            self._tables[slot][index] = block

    def _write(self, runs):
        """A block is written only by the sequence that has it alone, or who first filled it."""
        newcomers = {admission.slot for admission in self.steps[-1].admissions}
        written = set()
        for slot, run in runs:
            for position in run:
                cell = self._cell(slot, position)
                assert cell not in written
                written.add(cell)
                self._cache[cell] = self._content(slot, position)
                for other in self.engine.scheduler.running.values():
                    if other.slot != slot and cell[0] in other.blocks:
                        assert other.slot in newcomers

    def _cell(self, slot, position):
        index, offset = divmod(position, self.capacity.block_size)
        return self._tables[slot][index], offset

    def _content(self, slot, position):
        assert position < len(self._tokens[slot])
        return digest(self._tokens[slot][: position + 1]), self._requests[slot].cache_salt

    def _score(self, slot, run):
        prompt = self._requests[slot].prompt
        return [TokenLogprobs([prompt[p + 1]], [-p], 1) for p in run if p + 1 < len(prompt)]

    def _sample(self, slot, run):
        tokens = self._tokens[slot]
        assert len(tokens) == run.stop
        tokens.append(next_token(tokens, self._requests[slot].seed))
        return tokens[-1]


def make_engine(blocks=100, block_size=4, seqs=8, budget=64, depth=1, caching=True):
    executor = FakeExecutor(Capacity(blocks, block_size, seqs, budget), depth)
    executor.engine = Engine(executor, caching)
    return executor.engine


def run(engine, *requests):
    """Add the requests, run until idle, and return the updates."""
    for request in requests:
        engine.add(request)
    updates = []
    while engine.busy:
        updates += engine.step()
    return updates


def output_of(updates, id_):
    return [token for update in updates if update.id == id_ for token in update.token_ids]
