"""Each style takes a reply as its model's chat template writes it, and reads it back."""

import dataclasses
import itertools

import pytest

import jaxkern as jk
from benchmarks.tool_data import STYLES, written

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "array", "items": {"type": "integer"}},
        "Alert": {"type": ["boolean", "null"]},
    },
    "required": ["city"],
}
DEFINITIONS = [{"name": "weather", "parameters": WEATHER}, {"name": "now"}]
CALLS = [("weather", {"city": "Zürich", "days": [1, 2], "Alert": True}), ("now", {})]
JSON = '{"city": "Zürich", "days": [1, 2], "Alert": true}'
REPLIES = {
    "hermes": "<think>\nHm.\n</think>\n\nWait.\n"
    f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "mistral": f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]now[ARGS]{{}}",
    "qwen3_coder": "<think>\nHm.\n</think>\n\nWait.\n\n<tool_call>\n<function=weather>\n"
    "<parameter=city>\nZürich\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n"
    "<parameter=Alert>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    f" to=functions.weather<|channel|>commentary json<|message|>{JSON}<|call|><|start|>assistant"
    " to=functions.now<|channel|>commentary json<|message|>{}<|call|>",
    "gemma4": "<|channel>thought\nHm.\n<channel|>"
    '<|tool_call>call:weather{Alert:true,city:<|"|>Zürich<|"|>,days:[1,2]}<tool_call|>'
    "<|tool_call>call:now{}<tool_call|>Wait.",
}


def tools_with(style, **properties):
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    return jk.Tools([{"name": "f", "parameters": schema}], style=style)


def one_call(style, **arguments):
    return written(style, jk.Reply("", "", [("f", arguments)]))


@pytest.mark.parametrize("style", REPLIES)
def test_a_whole_reply(style):
    tools, text, reply = jk.Tools(DEFINITIONS, style=style), REPLIES[style], ("Hm.", "Wait.", CALLS)
    assert tools.grammar(reasoning=True).matches(text)
    assert tools.parse(text) == reply
    assert written(style, jk.Reply(*reply)) == text
    assert not tools.grammar().matches(text)
    assert not tools.grammar(parallel=False, reasoning=True).matches(text)


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("llama3", f'{{"name": "weather", "parameters": {JSON}}}'),
        ("llama3", f'<|python_tag|>{{"name": "weather", "parameters": {JSON}}}'),
        ("mistral", f"[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{JSON}"),
        ("mistral", f'[TOOL_CALLS][{{"name": "weather", "arguments": {JSON}, "id": "a1B2c3D4e"}}]'),
        ("mistral", f'[TOOL_CALLS] [{{"name": "weather", "arguments": {JSON}}}]'),
        (
            "harmony",
            f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        ),
        (
            "gemma4",
            '<|tool_call>call:weather{city:<|"|>Zürich<|"|>,days:[1,2],Alert:true}<tool_call|>',
        ),
    ],
)
def test_other_spellings_of_a_call(style, text):
    tools = jk.Tools(DEFINITIONS, style=style)
    assert tools.grammar("required").matches(text) and tools.grammar().matches(text)
    assert tools.parse(text) == ("", "", CALLS[:1])


@pytest.mark.parametrize("style", STYLES)
def test_each_choice_allows_its_own_replies(style):
    tools = jk.Tools(DEFINITIONS, style=style)
    replies = {
        "text": ("", "Hi.", []),
        "weather": ("", "", CALLS[:1]),
        "now": ("", "", CALLS[1:]),
        "text and now": ("", "Hi.", CALLS[1:]),
        "now twice": ("", "", CALLS[1:] * 2),
    }
    twice = [] if style == "llama3" else ["now twice"]
    for choice, expected in [
        ("auto", ["text", "weather", "now", "text and now", *twice]),
        ("required", ["weather", "now", *twice]),
        ("none", ["text"]),
        ("now", ["now"]),
    ]:
        grammar = tools.grammar(choice)
        texts = {name: written(style, jk.Reply(*reply)) for name, reply in replies.items()}
        assert [name for name, text in texts.items() if grammar.matches(text)] == expected
        assert all(tools.parse(texts[name]) == replies[name] for name in expected)


@pytest.mark.parametrize("style", STYLES)
def test_reasoning_that_the_prompt_opened_must_be_closed(style):
    tools = jk.Tools(DEFINITIONS, style=style)
    call = written(style, jk.Reply("", "", CALLS[:1]))
    thought = f"I could write {call}."
    text = written(style, jk.Reply(thought, "", CALLS[1:]))
    text = text[text.index(thought) :]
    grammar = tools.grammar(reasoning="open")
    assert grammar.matches(text) and not grammar.matches(call)
    assert tools.parse(text) == (thought, "", CALLS[1:])


@pytest.mark.parametrize("style", STYLES)
def test_quotes_and_markers_in_names_and_arguments_stay_text(style):
    odd = '"a" \\ .* {name} {id} </think></tool_call>[TOOL_CALLS]<|call|><tool_call|></parameter>é'
    properties = {odd: {"type": "string", "description": odd}, "xml:lang": {"const": odd}}
    schema = {"type": "object", "properties": properties}
    tools = jk.Tools([{"name": odd, "description": odd, "parameters": schema}], style=style)
    reply = jk.Reply("", "", [(odd, {odd: f"\n{odd}\n", "xml:lang": odd})])
    text = written(style, reply)
    assert tools.grammar(reasoning=True).matches(text)
    assert tools.parse(text) == reply
    assert not tools.grammar("required").matches(text.replace(".*", "xx", 1))


def test_the_closer_of_reasoning_stays_text_in_mistrals_earlier_form():
    text = '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "a[/THINK]b"}}]'
    reply = jk.Tools(DEFINITIONS, style="mistral").parse(text)
    assert reply == ("", "", [("weather", {"city": "a[/THINK]b"})])


@pytest.mark.parametrize(
    ("style", "pieces", "delimiter"),
    [
        ("gemma4", ["a", "é", "<", '<|"', '<|"|', ">"], '<|"|>'),
        ("qwen3_coder", ["a", "é", "\n", "\n</", "\n</parameter", ">"], "\n</parameter>"),
    ],
)
@pytest.mark.parametrize(("shortest", "longest"), [(0, 0), (0, 4), (2, 5), (3, 13), (0, 300)])
def test_a_raw_strings_length_is_exact(style, pieces, delimiter, shortest, longest):
    tools = tools_with(style, s={"type": "string", "minLength": shortest, "maxLength": longest})
    grammar = tools.grammar("required")
    for count, padding in itertools.product(range(4), ["", "a" * max(longest - 3, 0)]):
        for value in (padding + "".join(p) for p in itertools.product(pieces, repeat=count)):
            is_valid = shortest <= len(value) <= longest and delimiter not in value
            assert grammar.matches(one_call(style, s=value)) == is_valid, value


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"type": ["string", "integer"], "minimum": 20}, "12", "12"),
        ({"type": ["string", "integer"], "minimum": 20}, "21", 21),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "boolean"}, "false", False),
        ({}, '[{"a": null}]', [{"a": None}]),
        ({}, "1.5 m", "1.5 m"),
    ],
)
def test_the_schema_types_a_parameter_tag(schema, text, value):
    tools, reply = tools_with("qwen3_coder", x=schema), one_call("qwen3_coder", x=text)
    assert tools.grammar().matches(reply)
    assert repr(tools.parse(reply).calls[0].arguments) == repr({"x": value})


def test_gemma_quotes_a_key_that_would_not_read_back_bare():
    tools = tools_with("gemma4", **{"a:1,b": {"type": "null"}})
    text = '<|tool_call>call:f{<|"|>a:1,b<|"|>:None}<tool_call|>'
    assert tools.grammar().matches(text)
    assert not tools.grammar().matches(text.replace('<|"|>', ""))
    assert tools.parse(text).calls == [("f", {"a:1,b": None})]


def test_a_style_of_ones_own():
    style = jk.ToolStyle("{name}({arguments})", calls="@@{calls}@@", separator="; ")
    tools = jk.Tools(DEFINITIONS, style=style)
    text = f"Hi @@@weather({JSON}); now({{}})@@"
    assert tools.grammar().matches(text)
    assert tools.parse(text) == ("", "Hi @", CALLS)
    with pytest.raises(ValueError, match="the style has no block"):
        tools.grammar(reasoning=True)
    tools = jk.Tools(DEFINITIONS, style=dataclasses.replace(style, reasoning="(({text}))"))
    assert tools.grammar(reasoning=True).matches(f"((Hm.)){text}")
    assert tools.parse(f"((Hm.)){text}") == ("Hm.", "Hi @", CALLS)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"call": "<a>{name}"}, ValueError, "call must hold {arguments} once"),
        ({"call": []}, ValueError, "call must hold {arguments} once"),
        ({"call": "<a>{arguments}{name}"}, ValueError, "{name} once, before {arguments}"),
        ({"call": "{name}{arguments}"}, ValueError, "must start with fixed text"),
        ({"call": 3}, TypeError, "call must be a str or a list of them, got 3"),
        ({"calls": "{id}{calls}"}, ValueError, "only call may hold {id}"),
        ({"reasoning": "<a>{text}"}, ValueError, "fixed text on both sides"),
        ({"separator": 1}, TypeError, "separator must be a str or None"),
        ({"syntax": "yaml"}, ValueError, "got 'yaml'"),
    ],
)
def test_a_faulty_style(fields, error, message):
    with pytest.raises(error, match=message):
        jk.ToolStyle(**{"call": "<a>{name}{arguments}"} | fields)
