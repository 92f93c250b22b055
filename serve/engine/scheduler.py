"""Decides what each step computes.

There are no phases. A sequence has known tokens and computed tokens, and a step spends its token
budget on closing that gap. Prefill, chunked prefill, prefix hits and decode are all this rule.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from serve.engine.kv_manager import KVManager
from serve.engine.requests import Capacity, Constraint, Request, TokenLogprobs, Update
from serve.engine.sequence import NO_SLOT, Sequence
from serve.engine.steps import NO_TOKEN, Admission, Step, StepResult
from serve.outputs import FinishReason


@dataclass(slots=True)
class Plan:
    """A step, and whom it is for."""

    budget: int
    step: Step = field(default_factory=Step)
    sequences: list[Sequence] = field(default_factory=list)
    runs: list[int] = field(default_factory=list)  # each one's `run` when it was planned


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.kv = KVManager(capacity.num_blocks, capacity.block_size, prefix_caching)
        # Both are in order of arrival, and all who run arrived before all who wait.
        self.running: dict[int, Sequence] = {}
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.num_preemptions = 0
        self._token_budget = capacity.max_num_batched_tokens
        self._free_slots = list(reversed(range(capacity.max_num_seqs)))

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        self.waiting[request.id] = Sequence.start(request, constraint)

    def abort(self, request_id: int) -> None:
        if request_id in self.running:
            self._stop(self.running[request_id])
        else:
            self.waiting.pop(request_id, None)

    def schedule(self) -> Plan | None:
        """Spend one token budget: running sequences first, then the queue."""
        plan = Plan(self._token_budget)
        preemptions = self.num_preemptions
        self._advance_running(plan)
        if self.num_preemptions == preemptions:  # otherwise admitting would only evict again
            self._admit_waiting(plan)
        return plan if plan.sequences else None

    def complete(self, plan: Plan, result: StepResult) -> list[Update]:
        """Take in a step's results, except for sequences that have stopped running since."""
        step, sequences, runs = plan.step, plan.sequences, plan.runs
        for entry, scores in zip(step.scored, result.prompt_logprobs, strict=True):
            sequence = sequences[entry]
            if sequence.run == runs[entry] and (known := sequence.prompt_logprobs) is not None:
                known += scores[len(known) - step.starts[entry] :]
        return [
            self._append(sequences[entry], result.token_ids[row], result.logprobs.get(row))
            for row, entry in enumerate(step.sampled)
            if sequences[entry].run == runs[entry]
        ]

    def _advance_running(self, plan: Plan) -> None:
        block_size = self.kv.block_size
        for sequence in list(self.running.values()):
            if not plan.budget or sequence.slot == NO_SLOT:  # it was preempted, as were the rest
                return
            if sequence.pending and len(sequence.tokens) + sequence.pending >= sequence.max_length:
                continue  # its last token is on the way
            if sequence.pending and sequence.constraint:
                continue  # what may come next depends on the token that is on the way
            if sequence.computed < len(sequence.blocks) * block_size or self._grow(sequence, plan):
                self._advance(sequence, plan)

    def _grow(self, sequence: Sequence, plan: Plan) -> bool:
        """Find it another block. The newest sequence gives way, so the oldest always advances."""
        while not self.kv.grow(sequence):
            newest = next(reversed(self.running.values()))
            self._preempt(newest)
            if newest is sequence:
                return False
        plan.step.new_blocks.extend((sequence.slot, len(sequence.blocks) - 1, sequence.blocks[-1]))
        return True

    def _admit_waiting(self, plan: Plan) -> None:
        while self.waiting and self._free_slots and plan.budget:
            sequence = next(iter(self.waiting.values()))
            if not self.kv.admit(sequence):
                return
            request = sequence.request
            self.running[request.id] = self.waiting.pop(request.id)
            slot = sequence.slot = self._free_slots.pop()
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = sequence.computed
            output = sequence.tokens[len(request.prompt) :]
            plan.step.admissions.append(Admission(slot, request, output))
            for index, block in enumerate(sequence.blocks):
                plan.step.new_blocks.extend((slot, index, block))
            self._advance(sequence, plan)

    def _advance(self, sequence: Sequence, plan: Plan) -> None:
        step, start, entry = plan.step, sequence.computed, len(plan.sequences)
        count = len(sequence.tokens) + sequence.pending - start
        if count <= plan.budget:
            step.sampled.append(entry)
            sequence.pending += 1
            if sequence.constraint:
                output = sequence.tokens[len(sequence.request.prompt) :]
                step.masks[entry] = sequence.constraint.allowed(output)
        else:
            count = plan.budget
        if sequence.prompt_logprobs is not None and start < len(sequence.request.prompt) - 1:
            step.scored.append(entry)
        step.slots.append(sequence.slot)
        step.starts.append(start)
        step.counts.append(count)
        plan.sequences.append(sequence)
        plan.runs.append(sequence.run)
        plan.budget -= count
        sequence.computed += count
        if sequence.computed // self.kv.block_size > sequence.num_published:
            self.kv.publish(sequence)

    def _append(self, sequence: Sequence, token: int, logprobs: TokenLogprobs | None) -> Update:
        request, tokens = sequence.request, [token]
        reason: FinishReason | None = None
        if token == NO_TOKEN:
            tokens, reason = [], "error"
        elif not request.max_tokens:  # only its prompt was wanted
            tokens, reason = [], "length"
        elif token in request.stop_token_ids:
            reason = "stop"
        elif len(sequence.tokens) + 1 == sequence.max_length:
            reason = "length"
        sequence.tokens += tokens
        sequence.pending -= 1
        if reason:
            self._stop(sequence)
        prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        scores = [logprobs] if logprobs and tokens else None
        cached = sequence.num_cached_tokens or 0
        return Update(request.id, tokens, reason, cached, scores, prompt_logprobs)

    def _preempt(self, sequence: Sequence) -> None:
        """Tokens still in flight are dropped. Sampling is stateless, so they will come again."""
        self._stop(sequence)
        self.waiting[sequence.request.id] = sequence
        self.waiting.move_to_end(sequence.request.id, last=False)
        self.num_preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        del self.running[sequence.request.id]
        self.kv.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pending = NO_SLOT, 0
        sequence.run += 1
