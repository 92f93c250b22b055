"""Gathers the engine's updates for one prompt into its output."""

from collections.abc import Set
from typing import Literal

from serve.engine.requests import Request, TokenLogprobs, Update
from serve.outputs import CompletionOutput, FinishReason, Logprob, Logprobs, RequestOutput
from serve.text.detokenizer import Detokenizer
from serve.text.stop_strings import StoppableText
from serve.text.tokenizer import Tokenizer


class Choice:
    """One of a prompt's n samples."""

    def __init__(self, request: Request, tokenizer: Tokenizer, skipped: Set[int]) -> None:
        params = request.params
        self.request = request
        self.finish_reason: FinishReason | None = None
        self._stop_reason: str | int | None = None
        self._token_ids: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._cumulative_logprob = 0.0
        self._weight_versions: list[tuple[str, int]] = []
        self._given_characters = self._given_tokens = 0
        self._detokenizer = Detokenizer(tokenizer, request.prompt, skipped)
        self._text = StoppableText(params.stop or (), params.include_stop_str_in_output)

    def extend(self, update: Update) -> None:
        params, versions = self.request.params, self._weight_versions
        if update.token_ids and (not versions or versions[-1][0] != update.weight_version):
            versions.append((update.weight_version, len(self._token_ids)))
        for index, token in enumerate(update.token_ids):
            self._token_ids.append(token)
            if update.logprobs:
                self._logprobs.append(_describe(update.logprobs[index], self._detokenizer))
                self._cumulative_logprob += update.logprobs[index].logprobs[0]
            if token in self.request.stop_token_ids:
                self._stop_reason = token if token in (params.stop_token_ids or ()) else None
                if not params.include_stop_str_in_output:
                    break
            may_stop = len(self._token_ids) > params.min_tokens
            if stop := self._text.append(self._detokenizer.push(token), may_stop):
                self.finish_reason, self._stop_reason = "stop", stop
                return
        self.finish_reason = update.finish_reason

    def output(self, index: int, only_new: bool) -> CompletionOutput:
        scored = self.request.params.logprobs is not None
        text = self._text.text if self.finish_reason else self._text.settled()
        characters, tokens = self._given_characters, self._given_tokens
        if only_new:
            self._given_characters, self._given_tokens = len(text), len(self._token_ids)
        return CompletionOutput(
            index=index,
            text=text[characters:],
            token_ids=self._token_ids[tokens:],
            cumulative_logprob=self._cumulative_logprob if scored else None,
            logprobs=self._logprobs[tokens:] if scored else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            weight_versions=self._weight_versions.copy(),
        )


class Generation:
    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        requests: list[Request],
        tokenizer: Tokenizer,
        skipped: Set[int],
    ) -> None:
        self.request_id = request_id
        self.requests = requests
        # Its reader wants each output to hold everything, or what is new, or only the last one.
        self.output_kind: Literal["cumulative", "delta", "final"] = "cumulative"
        self._prompt = prompt
        self._tokenizer = tokenizer
        self._choices = {request.id: Choice(request, tokenizer, skipped) for request in requests}
        self._prompt_logprobs: list[Logprobs | None] | None = None
        self._num_cached_tokens = 0

    @property
    def unfinished(self) -> list[int]:
        """The ids of its sequences that the engine should still be running."""
        return [id_ for id_, choice in self._choices.items() if not choice.finish_reason]

    def apply(self, update: Update) -> bool:
        """Return whether a stop string has ended the sequence, which the engine cannot know."""
        choice = self._choices[update.id]
        if choice.finish_reason:
            return False
        if choice.request is self.requests[0]:
            self._num_cached_tokens = update.num_cached_tokens
        if update.prompt_logprobs is not None:
            self._prompt_logprobs = self._describe_prompt(update.prompt_logprobs)
        choice.extend(update)
        return bool(choice.finish_reason and not update.finish_reason)

    def abort(self) -> None:
        for choice in self._choices.values():
            choice.finish_reason = choice.finish_reason or "abort"

    def output(self) -> RequestOutput:
        """Each text only ever grows at its end."""
        only_new = self.output_kind == "delta"
        finished, choices = not self.unfinished, list(self._choices.values())
        awaits_scores = self.requests[0].score_prompt and self._prompt_logprobs is None
        if only_new and awaits_scores and not finished:
            choices = []  # a stream starts with the prompt's scores, which one sample brings
        return RequestOutput(
            request_id=self.request_id,
            prompt=self._prompt,
            prompt_token_ids=self.requests[0].prompt,
            prompt_logprobs=self._prompt_logprobs,
            outputs=[choice.output(i, only_new) for i, choice in enumerate(choices)],
            finished=finished,
            num_cached_tokens=self._num_cached_tokens,
        )

    def _describe_prompt(self, scores: list[TokenLogprobs]) -> list[Logprobs | None]:
        detokenizer = Detokenizer(self._tokenizer, [])
        described: list[Logprobs | None] = [None]
        for previous, entry in zip(self.requests[0].prompt, scores, strict=False):
            detokenizer.push(previous)
            described.append(_describe(entry, detokenizer))
        return described


def _describe(entry: TokenLogprobs, detokenizer: Detokenizer) -> Logprobs:
    ranks = [entry.rank, *range(1, len(entry.token_ids))]
    return {
        token: Logprob(logprob, rank, detokenizer.piece(token))
        for token, logprob, rank in zip(entry.token_ids, entry.logprobs, ranks, strict=True)
    }
