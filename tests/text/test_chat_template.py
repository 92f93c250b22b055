"""Histories under templates that are as particular as real ones."""

import pytest

from serve.errors import RequestError, StartupError
from serve.text.conversation import Function
from tests.text.formats import CALLS, TEMPLATES, USER, Chat, assistant, parse, results

SHOW = "[{{ m.role }}]{{ m.content }}"
CALL = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
LOOP = [USER, assistant(CALLS[1:], "Looking"), *results(2)]


def each(body, condition="true"):
    loop = f"{{% for m in messages if {condition} %}}{body}{{% endfor %}}"
    return "{{ tools | tojson if tools }}" + loop


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('No!') }}}}{{% endif %}}"


def say(role, text):
    return {"role": role, "content": text}


def test_a_template_that_knows_no_tools_is_told_of_them_and_of_their_results(spelling):
    source = "{% for m in messages if m.role != 'tool' %}" + SHOW + "{% endfor %}"
    prompt, turn = Chat(spelling, source).render([say("system", "Be brief."), *LOOP])
    system, _, rest = prompt.partition("[user]")
    assert system.startswith("[system]Be brief.\n\nYou can call")
    assert '{"name": "edit_now"}' in system
    assert parse(turn, [system])[2] == [("tool_name", '{"key": "value"}')]
    assert rest.endswith(
        '"note": "no"}}\n</tool_call>[user]<tool_response>\nResult 0\n</tool_response>\n\n'
        "<tool_response>\nResult 1\n</tool_response>"
    )


def test_a_format_that_we_do_not_know_is_replaced_only_where_calls_must_be_parsed(spelling):
    own = "{% for c in m.tool_calls %}<tool_call>{{ c.function.arguments }}!{% endfor %}"
    chat = Chat(spelling, each(SHOW + own))
    assert "<tool_call>{}!" in chat.template.render(LOOP, tools=[{"function": {"name": "f"}}])
    prompt, _ = chat.render(LOOP)
    assert "!" not in prompt
    assert "You can call" in prompt


@pytest.mark.parametrize(
    "source",
    [
        each(SHOW + CALL, "m.role != 'system'"),
        each(refuse("m.role == 'system' and not loop.first") + SHOW + CALL),
        each(refuse("not loop.first and m.role == loop.previtem.role != 'tool'") + SHOW + CALL),
        each(
            refuse("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'")
            + SHOW
            + CALL
        ),
        each(refuse("m.role not in ('user', 'assistant')") + SHOW),
        each("{% if m.tool_calls %}" + CALL + "{% else %}" + SHOW + "{% endif %}"),
        each(refuse("m.tool_calls | length > 1") + SHOW + CALL),
        each(SHOW + CALL.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
    ],
    ids=["system", "late", "alternate", "after", "roles", "text", "refuses two", "drops second"],
)
def test_every_message_reaches_the_prompt_in_order(spelling, source):
    opening = [say("system", "Sys"), say("developer", "Dev"), say("user", "First")]
    messages = [*opening, *LOOP, say("user", "After"), say("system", "Late")]
    prompt, _ = Chat(spelling, source).render(messages)
    places = [prompt.index(message["content"]) for message in messages]
    assert places == sorted(places)
    assert prompt.index("Looking") < prompt.rindex("edit_now") < prompt.index("Result 0")
    assert '"note": "no"' in prompt


def test_a_message_that_no_arrangement_shows_is_refused(spelling):
    with pytest.raises(RequestError, match="leave out a message with the role 'assistant'"):
        Chat(spelling, each(SHOW, "m.role != 'assistant'")).render(LOOP)


def test_required_calls_are_one_if_the_template_takes_no_more(spelling):
    sources = [each(refuse("m.tool_calls | length > 1") + SHOW + CALL), each(SHOW + CALL)]
    turns = [Chat(spelling, source).render([USER], required=True)[1] for source in sources]
    assert [turn.tools.parallel for turn in turns] == [False, True]


@pytest.mark.parametrize(
    ("given", "shown"),
    [(" ", "{}"), ('{"a": "x ', r'{"arguments": "{\"a\": \"x "}'), ('{"a": "\\ud800"}', "ud800")],
)
def test_arguments_that_are_no_json_object_still_go_back(spelling, given, shown):
    message = assistant(CALLS[1:2])
    message["tool_calls"][0]["function"]["arguments"] = given
    assert (
        shown.encode() in Chat(spelling, each(CALL + SHOW)).render([USER, message], ())[0].encode()
    )


def test_mistrals_ids_have_nine_characters_and_still_match(spelling):
    source = TEMPLATES["mistral with ids"].replace("</s>", "{{ m.tool_call_id }}</s>")
    prompt, _ = Chat(spelling, source).render(LOOP)
    id_ = prompt.partition("[CALL_ID]")[2].partition("[ARGS]")[0]
    assert (len(id_), id_.isalnum(), f"Result 0{id_}" in prompt) == (9, True, True)


def test_a_tool_lacks_nothing_that_its_template_needs(spelling):
    listing = "{% for t in tools %}{{ t.function.description + t.function.name }}"
    listing += "{{ t.function.parameters.properties | length }}{% endfor %}"
    source = listing + "{% for m in messages %}" + SHOW + CALL + "{% endfor %}"
    assert Chat(spelling, source).render([USER], (Function("f"),))[0] == "f0[user]Please"


def test_content_may_be_strings_and_thinking_parts(spelling):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, "a", "b"]
    prompt, _ = Chat(spelling, TEMPLATES["hermes"]).render([USER, say("assistant", parts)], ())
    assert "assistant:<think>Hm</think>a\nb</s>" in prompt


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "//"),
        ({"reasoning_effort": "high"}, "True/True/high"),
        ({"reasoning_effort": "low"}, "True/True/"),
        ({"reasoning_effort": "none"}, "False/False/none"),
        ({"thinking": False}, "False/False/none"),
    ],
)
def test_effort_sets_the_switches_that_a_template_has_and_is_never_refused(spelling, fields, shown):
    source = refuse("reasoning_effort == 'low'")
    source += "{{ enable_thinking }}/{{ thinking }}/{{ reasoning_effort }}"
    assert Chat(spelling, source).render([USER], (), **fields)[0] == shown


@pytest.mark.parametrize(
    ("begun", "state"), [("Well", (False, False)), ("<think>Well", (True, True))]
)
def test_a_prefilled_turn_goes_on_in_its_answer_or_its_thought(spelling, begun, state):
    chat = Chat(spelling, TEMPLATES["hermes"])
    prompt, turn = chat.render([USER, say("assistant", begun)], continue_final_message=True)
    assert (prompt.endswith(begun), turn.may_think, turn.in_thought) == (True, *state)


def test_a_format_is_known_by_what_is_rendered_and_not_by_a_mention(spelling):
    chat = Chat(spelling, "{# <function= <arg_key> [THINK] #}" + TEMPLATES["llama3_json"])
    _, turn = chat.render([USER])
    assert ("llama3_json" in turn.calls.names, turn.thoughts.begin) == (True, "<think>")


def test_the_parsers_options_override_the_template(spelling):
    parsers = {"tool_call_parser": "qwen3_xml", "reasoning_parser": "mistral"}
    prompt, turn = Chat(spelling, TEMPLATES["hermes"], **parsers).render(LOOP)
    assert "<function=edit_now>" in prompt
    written = "[THINK]Hm[/THINK]<tool_call><function=edit_now></function></tool_call>"
    assert parse(turn, [written]) == ("Hm", "", [("edit_now", "{}")])
    for option in parsers:
        with pytest.raises(StartupError, match=f"{option} must be one of .*gemma4"):
            Chat(spelling, None, **{option: "nope"})


def test_arguments_too_deep_to_write_are_refused(spelling):
    message = assistant(CALLS[1:2])
    message["tool_calls"][0]["function"]["arguments"] = '{"a":' * 700 + "1" + "}" * 700
    with pytest.raises(RequestError, match="too deeply nested"):
        Chat(spelling, each(SHOW), tool_call_parser="gemma4").render([USER, message])
