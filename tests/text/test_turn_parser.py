"""Turns as models really write them, which is not always as their templates do."""

from functools import partial

import pytest

from serve.text.conversation import CallDelta, Function, TextDelta, ThoughtDelta, ToolUse, TurnEnd
from serve.text.dialects import glm, granite, harmony, hermes, llama, mistral, pythonic, qwen, think
from serve.text.turn import Turn, TurnParser
from tests.text.formats import parse

GRANITE, HERMES, LLAMA, QWEN = (module.CALLS for module in (granite, hermes, llama, qwen))
Turn = partial(Turn, thoughts=think.THINK)
KEYS = {"id": {"type": "integer"}, "q": {"type": "string"}}
TOOLS = ToolUse((Function("find", parameters={"properties": KEYS}), Function("now")))
FIND, NOW = '{"name": "find", "arguments": {"id":42}}', '{"name": "now", "arguments": {}}'
BOTH = [("find", '{"id":42}'), ("now", "{}")]


def xml(**arguments):
    written = "".join(f"<parameter={key}>{text}</parameter>" for key, text in arguments.items())
    return f"<tool_call><function=find>{written}</function></tool_call>"


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, f"Let me see.\n\n<tool_call>{FIND}</tool_call>\n", "Let me see.", BOTH[:1]),
        (HERMES, f"Before <tool_call>{FIND}</tool_call> after", "Before after", BOTH[:1]),
        (HERMES, f"A <tool_call> tag: <tool_call>{FIND}", "A <tool_call> tag:", BOTH[:1]),
        (GRANITE, '<tool_call>[{"arguments": {"a": 1}, "name": "f"}]', "", [("f", '{"a": 1}')]),
        (mistral.LISTED_CALLS, f'[TOOL_CALLS] [{FIND[:-1]}, "id": "a}}b"}}, {NOW}]', "", BOTH),
        (LLAMA, '<|python_tag|>{"name": "now"}<|eom_id|>', "", BOTH[1:]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\":1}"}', "", [("f", '{"a":1}')]),
        (QWEN, xml(id=" 1", q="1"), "", [("find", '{"id": 1, "q": "1"}')]),
        (
            QWEN,
            xml(id="1st", x="True", y="Tru"),
            "",
            [("find", '{"id": "1st", "x": true, "y": "Tru"}')],
        ),
        (QWEN, xml(q="\na</parameter>\n"), "", [("find", '{"q": "a</parameter>"}')]),
        (QWEN, "So\n<function=now></function>\n</tool_call>", "So", BOTH[1:]),
        (glm.CALLS, "\n<tool_call>now\n</tool_call>", "", BOTH[1:]),
        (pythonic.BARE, r"[find(q='''\x41'\d''',)]", "", [("find", r"""{"q":"A'\\d"}""")]),
        (
            harmony.CALLS,
            '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"id":42}<|call|>',
            "",
            BOTH[:1],
        ),
    ],
    ids=range(14),
)
def test_loose_calls_are_read_whole_or_a_character_at_a_time(form, text, content, calls):
    turn = Turn(TOOLS, form)
    assert parse(turn, [text]) == parse(turn, [*text, ""]) == ("", content, calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, " Use a <tool_call> tag, or <tool"),
        (HERMES, "<tool_call>\n{broken}\n</tool_call> \n"),
        (HERMES, '<tool_call>{"name": "find", "arguments": {"q": Oslo}}</tool_call>'),
        (HERMES, f"Not <think> first, and no marker: {FIND}"),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (mistral.LISTED_CALLS, "[TOOL_CALLS] []"),
        (glm.CALLS, "A <tool_call> ends with </tool_call>."),
        (pythonic.BARE, "[print(1), 2]"),
        (GRANITE, '<|tool_call|>[{"a":' + "[" * 2000 + "]" * 2000 + "}]"),
    ],
    ids=range(9),
)
def test_what_is_not_a_call_stays_content_to_the_letter(form, text):
    turn = Turn(TOOLS, form)
    assert parse(turn, [text]) == parse(turn, list(text)) == ("", text, [])


def test_a_call_that_goes_wrong_late_is_content_and_one_cut_short_stays_a_call():
    turn, start = Turn(TOOLS, HERMES), '<tool_call>{"name": "find", "arguments": {"q": "cu'
    broken = start + 't",}}</tool_call>'
    assert parse(turn, [broken]) == ("", broken, [])
    parser = TurnParser(turn)
    assert parser.feed(start)
    assert parser.feed(broken.removeprefix(start), "stop") == [TextDelta(broken), TurnEnd("stop")]
    assert parse(turn, [start], "length") == ("", "", [("find", '{"q": "cu')])


def test_a_thought_hides_its_calls_unless_the_turn_stops_inside_it():
    thought, turn = f"Try <tool_call>{NOW}</tool_call>", Turn(TOOLS, HERMES)
    assert parse(turn, list(f"<think>\n{thought}\n</think>\n\nNo.")) == (thought, "No.", [])
    assert parse(turn, list(f"<think>{thought}"), "length") == (thought, "", [])
    assert parse(turn, list(f"<think>{thought}")) == ("Try", "", BOTH[1:])
    opened = Turn(TOOLS, HERMES, in_thought=True)
    assert parse(opened, [f"Hm.</think><tool_call>{NOW}"]) == ("Hm.", "", BOTH[1:])
    assert parse(opened, ["Cut off </thi"]) == ("Cut off </thi", "", [])


def test_granites_response_tags_are_dropped_only_after_a_thought():
    turn, answer = Turn(ToolUse(), GRANITE, thoughts=granite.THOUGHTS), "<response>So</response>"
    assert parse(turn, list(f"<think>Hm</think>{answer}")) == ("Hm", "So", [])
    assert parse(turn, [answer]) == ("", answer, [])


def test_content_and_arguments_are_not_held_back():
    parser = TurnParser(Turn(TOOLS, HERMES))
    assert parser.feed("So <to") == [TextDelta("So")]
    call, more = parser.feed('ol_call>{"name": "find", "arguments": {"q": "O')
    assert (call.name, call.arguments + more.arguments) == ("find", '{"q": "O')


@pytest.mark.parametrize(("finish_reason", "end"), [("stop", "calls"), ("length", "length")])
def test_events_keep_the_order_of_the_text(finish_reason, end):
    text = f"<think>Hm</think>A<tool_call>{NOW}</tool_call>B"
    assert TurnParser(Turn(TOOLS, HERMES)).feed(text, finish_reason) == [
        *(ThoughtDelta("Hm"), TextDelta("A"), CallDelta(0, "now", ""), CallDelta(0, None, "{}")),
        *(TextDelta("\nB"), TurnEnd(end)),
    ]


def test_without_parallel_calls_only_the_first_is_kept():
    turn = Turn(ToolUse(TOOLS.functions, parallel=False), GRANITE)
    assert parse(turn, [f"<|tool_call|>[{FIND}, {NOW}]"]) == ("", "", BOTH[:1])
