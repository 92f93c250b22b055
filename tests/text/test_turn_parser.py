"""Reasoning and tool calls, against the JSON that was written and against a single feed."""

import json
from functools import partial
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve.text import dialects
from serve.text.conversation import CallDelta, Function, TextDelta, ThoughtDelta, ToolUse, TurnEnd
from serve.text.dialects import granite, hermes, llama, mistral, plain, think
from serve.text.turn import Turn, TurnParser

GRANITE, HERMES, LLAMA, MISTRAL, PLAIN = (m.CALLS for m in (granite, hermes, llama, mistral, plain))
Turn = partial(Turn, thoughts=think.THOUGHTS)
TOOLS = ToolUse((Function("find"), Function("now")))
FORMATS = st.sampled_from([HERMES, GRANITE, MISTRAL, LLAMA, PLAIN])
FIND, NOW = '{"name": "find", "arguments": {"id":42}}', '{"name": "now", "arguments": {}}'
BOTH = [("find", '{"id":42}'), ("now", "{}")]
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]"),
    *("<|python_tag|>", FIND, NOW, '{"name": "now"}', '{"name": "find", "parameters": {'),
    *('"name"', '"arguments"', '"\\ud800"', "<tool", "</", *'{}[]",;:\\ \na<'),
]
CUTS = st.lists(st.integers(0, 200))
repeatable = settings(derandomize=True, database=None, deadline=None)


def parse(turn, pieces):
    parser, reasoning, content, calls = TurnParser(turn), "", "", []
    for place, piece in enumerate(pieces, 1):
        events = parser.feed(piece, "stop" if place == len(pieces) else None)
        reasoning += "".join(event.text for event in events if isinstance(event, ThoughtDelta))
        content += "".join(event.text for event in events if isinstance(event, TextDelta))
        for index, call in ((e.index, e) for e in events if isinstance(e, CallDelta)):
            assert (call.name is not None) == (index == len(calls))
            if call.name is not None:
                calls.append((call.name, ""))
            calls[index] = (calls[index][0], calls[index][1] + call.arguments)
    return reasoning, content, calls


def split(text, cuts):
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, f"<tool_call>\n{FIND}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>", "", BOTH),
        (HERMES, f"Let me see.\n\n<tool_call>{FIND}</tool_call>\n", "Let me see.", BOTH[:1]),
        (GRANITE, f"<|tool_call|>[{FIND}, {NOW}]", "", BOTH),
        (GRANITE, '<tool_call>[{"arguments": {"a": 1}, "name": "f"}]', "", [("f", '{"a": 1}')]),
        (MISTRAL, f'[TOOL_CALLS] [{FIND[:-1]}, "id": "a}}b"}}, {NOW}]', "", BOTH),
        (LLAMA, f"{FIND}; {NOW}".replace("arguments", "parameters"), "", BOTH),
        (LLAMA, '<|python_tag|>{"name": "now"}', "", BOTH[1:]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\":1}"}', "", [("f", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cu', "", [("f", '{"a": "cu')]),
    ],
)
def test_each_format_gives_its_calls_whole_or_a_character_at_a_time(form, text, content, calls):
    turn = Turn(TOOLS, form)
    assert parse(turn, [text]) == parse(turn, [*text, ""]) == ("", content, calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, " Use a <tool_call> tag, or <tool"),
        (HERMES, "<tool_call>\n{broken}\n</tool_call> \n"),
        (HERMES, f"Not <think> first, and no marker: {FIND}"),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (MISTRAL, "[TOOL_CALLS] []"),
        (GRANITE, '<|tool_call|>[{"a":' + "[" * 2000 + "]" * 2000 + "}]"),
    ],
    ids=range(6),
)
def test_what_is_not_a_call_stays_content_to_the_letter(form, text):
    assert (
        parse(Turn(TOOLS, form), [text]) == parse(Turn(TOOLS, form), list(text)) == ("", text, [])
    )


def test_a_thought_is_apart_from_the_content_and_hides_its_calls():
    thought, turn = f"Try <tool_call>{FIND}", Turn(TOOLS, HERMES)
    assert parse(turn, list(f"<think>\n{thought}\n</think>\n\nNo.")) == (thought, "No.", [])
    opened = Turn(TOOLS, HERMES, in_thought=True)
    assert parse(opened, [f"Hm.</think><tool_call>{NOW}"]) == ("Hm.", "", BOTH[1:])
    assert parse(opened, ["Cut off </thi"]) == ("Cut off </thi", "", [])


def test_content_and_arguments_are_not_held_back():
    parser = TurnParser(Turn(TOOLS, HERMES))
    assert parser.feed("So <to") == [TextDelta("So")]
    call, more = parser.feed('ol_call>{"name": "find", "arguments": {"i')
    assert (call.name, call.arguments + more.arguments) == ("find", '{"i')


@pytest.mark.parametrize(("finish_reason", "end"), [("stop", "calls"), ("length", "length")])
def test_events_keep_the_order_of_the_text(finish_reason, end):
    text = f"<think>Hm</think>A<tool_call>{NOW}</tool_call>B"
    assert TurnParser(Turn(TOOLS, HERMES)).feed(text, finish_reason) == [
        *(ThoughtDelta("Hm"), TextDelta("A"), CallDelta(0, "now", ""), CallDelta(0, None, "{}")),
        *(TextDelta("B"), TurnEnd(end)),
    ]


@pytest.mark.parametrize(
    ("template", "form"),
    [
        ("<tool_call> ipython", HERMES),
        ("<tool_call> <|tool_call|>", GRANITE),
        ("<tool_call><function=", PLAIN),
        ("[TOOL_CALLS] [ARGS]", PLAIN),
    ],
)
def test_a_format_is_not_taken_for_one_whose_tags_it_borrows(template, form):
    assert dialects.call_dialect(template) is form


def test_without_parallel_calls_only_the_first_is_kept():
    turn = Turn(ToolUse(TOOLS.functions, parallel=False), GRANITE)
    assert parse(turn, [f"<|tool_call|>[{FIND}, {NOW}]"]) == ("", "", BOTH[:1])


@settings(repeatable, max_examples=600)
@given(FORMATS, st.booleans(), st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2)), CUTS)
def test_any_text_parses_the_same_however_it_is_split(form, in_thought, fragments, cuts):
    turn, text = Turn(TOOLS, form, in_thought=in_thought), "".join(fragments)
    assert parse(turn, split(text, cuts)) == parse(turn, [*text, ""]) == parse(turn, [text])


TRICKY = st.lists(st.sampled_from(FRAGMENTS), max_size=3).map("".join)
ARGUMENTS = st.dictionaries(TRICKY, TRICKY | st.dictionaries(TRICKY, st.integers()), max_size=2)


@repeatable
@given(FORMATS, st.lists(ARGUMENTS, min_size=1, max_size=3), CUTS)
def test_any_arguments_come_back_as_written(form, arguments, cuts):
    text = form.write([{"name": "find", "arguments": each} for each in arguments])
    _, content, calls = parse(Turn(TOOLS, form), split(text, cuts))
    assert (content, [json.loads(written) for _, written in calls]) == ("", arguments)
