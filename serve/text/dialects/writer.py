"""Makes the events of a turn from what its parser finds."""

from itertools import groupby

from serve.outputs import FinishReason
from serve.text.conversation import CallDelta, TextDelta, ThoughtDelta, ToolUse, TurnEnd, TurnEvent

_THOUGHT, _TEXT = -2, -1  # where a piece of text goes, if not to the call with that index


class EventWriter:
    """Gathers events. White space is held back, since what stands beside a tag is dropped."""

    def __init__(self, tools: ToolUse) -> None:
        self.functions = {function.name: function for function in tools.functions}
        self.enforced = tools.enforced
        self.finish_reason: FinishReason | None = None  # set before the last text is parsed
        self.in_thought = False
        self._parallel = tools.parallel
        self._pieces: list[tuple[int, str | None, str]] = []  # where to, a call's name, and text
        self._space: list[str] = []
        self._spoke = self._after_call = self._freeform = False
        self._call: list[tuple[int, str | None, str]] | None = None  # its unsent pieces
        self._call_shown = self._call_sent = False
        self._index = self._num_calls = 0

    @property
    def in_call(self) -> bool:
        return self._call is not None

    def add_text(self, text: str) -> None:
        body = text.rstrip() if self.in_thought or self.functions else text
        if body:
            place = _THOUGHT if self.in_thought else _TEXT
            self._pieces.append((place, None, "".join(self._space) + body))
            self._space, self._spoke, self._after_call = [], True, False
        if len(body) < len(text):
            self._space.append(text[len(body) :])

    def end_thought(self) -> None:
        self._space, self._spoke, self.in_thought = [], False, False

    def separate(self) -> None:
        """Keep the words on either side of something else apart."""
        self._space = (self._space or ["\n"]) if self._spoke else []
        self._after_call = True

    def open_call(self, name: str) -> None:
        self._freeform = name in self.functions and self.functions[name].freeform
        self._call, self._call_shown, self._call_sent = [(self._index, name, "")], False, False

    def add_arguments(self, json_text: str, value: str | None = None) -> None:
        """`value` is the same text with no escapes, if it is part of a value and not syntax.

        A call is not sent before its first value, by when most that are malformed have shown it.
        """
        assert self._call is not None
        self._call_shown |= value is not None
        if text := value if self._freeform else json_text:
            self._call.append((self._index, None, text))

    def close_call(self) -> None:
        self._send_call()
        self._call = None
        self._index += 1
        self._num_calls += 1
        self.separate()

    def withdraw_call(self) -> None:
        """What a stream has already been sent of it stays there."""
        if self.in_call:
            self._call = None
            self._index += self._call_sent

    def drain(self) -> list[TurnEvent]:
        """The events since it was last called."""
        if self._call_shown:
            self._send_call()
        if self.finish_reason and self._space and not (self._after_call or self.in_thought):
            self._pieces.append((_TEXT, None, "".join(self._space)))
        runs, self._pieces = groupby(self._pieces, lambda piece: piece[:2]), []
        events = [_event(to, name, "".join(each[2] for each in run)) for (to, name), run in runs]
        if reason := self.finish_reason:
            events.append(TurnEnd("calls" if reason == "stop" and self._num_calls else reason))
        return events

    def _send_call(self) -> None:
        if self._call:
            if self._parallel or not self._num_calls:
                self._pieces += self._call
            self._call, self._call_sent = [], True


def _event(place: int, name: str | None, text: str) -> TurnEvent:
    if place >= 0:
        return CallDelta(place, name, text)
    return ThoughtDelta(text) if place == _THOUGHT else TextDelta(text)
