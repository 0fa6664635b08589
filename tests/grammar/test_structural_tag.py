"""Each kind of XGrammar's structural tags is enforced, or refused by name."""

import codecs
import itertools
import json
import re

import pytest

import jaxkern as jk
from jaxkern import Grammar, GrammarError
from support.guide import BYTES, feed

POINT = {"type": "object", "properties": {"x": {"type": "integer"}, "s": {"type": "string"}}}
DIGIT, TEXT = {"type": "regex", "pattern": r"\d"}, {"type": "any_text"}


def const(value):
    return {"type": "const_string", "value": value}


def tag(begin, content=DIGIT, end=";"):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def token(value):
    return {"type": "token", "token": value}


def schema(**fields):
    return {"type": "json_schema", "json_schema": POINT, **fields}


def triggered(**fields):
    return {
        "type": "triggered_tags",
        "triggers": ["<f"],
        "tags": [tag("<fa"), tag("<fb")],
        **fields,
    }


def separated(**fields):
    return {"type": "tags_with_separator", "tags": [tag("a"), tag("b")], "separator": ",", **fields}


CASES = [
    (const("a.*"), ["a.*"], ["", "ab"]),
    (DIGIT, ["1"], ["", "a1", "1\n", "\u0661"]),
    (TEXT | {"excludes": ["ab"]}, ["", "ba\né"], ["aab"]),
    (TEXT | {"max_chars": 2}, ["", "éé"], ["abc"]),
    (schema(), ['{\n  "x": 1\n}'], ['{"x": "1"}', '{"y": 1}']),
    (schema(max_whitespace_cnt=1), ['{"x": 1}'], ['{"x":  1}']),
    (schema(json_schema=True), ["[1]", '"a"'], ["a"]),
    (
        schema(style="gemma", excludes=["<t>"]),
        ['{x:1,s:<|"|>"<|"|>}'],
        ['{"x":1}', '{s:<|"|><t><|"|>}'],
    ),
    (
        {"type": "qwen_xml_parameter", "json_schema": POINT},
        ["<parameter=x>1</parameter><parameter=s>a<</parameter>", "<parameter=x>\n1\n</parameter>"],
        ["<parameter=x>a</parameter>", "<parameter=s>\n</parameter>\n</parameter>"],
    ),
    ({"type": "grammar", "grammar": 'root ::= "(" root ")" | "x"'}, ["((x))"], ["(x"]),
    ({"type": "grammar", "grammar": 'start: "a"+', "syntax": "lark"}, ["aa"], [""]),
    ({"type": "sequence", "elements": [const("a"), DIGIT]}, ["a1"], ["a", "1a"]),
    ({"type": "or", "elements": [const("a"), DIGIT]}, ["a", "1"], ["a1"]),
    ({"type": "optional", "content": DIGIT}, ["", "1"], ["11"]),
    ({"type": "star", "content": DIGIT}, ["", "123"], ["a"]),
    ({"type": "plus", "content": DIGIT}, ["1", "123"], [""]),
    ({"type": "repeat", "content": DIGIT, "min": 2, "max": 3}, ["12", "123"], ["1", "1234"]),
    ({"type": "repeat", "content": DIGIT, "min": 2, "max": -1}, ["1234"], ["1"]),
    (tag("<", TEXT, [">", "]]"]), ["<a]>", "<]]"], ["<a>b>", "<a]]>", "<a"]),
    (tag(token("<a>"), {"type": "any_tokens"}, token("<b>")), ["<a>x<b>"], ["<a><b><b>"]),
    (tag("(", triggered(), ")"), ["(x<fa1;y)"], ["(x)y)"]),
    (triggered(), ["", "x<fa1;y<fb2;z", "<"], ["<fc1;", "x<fa1", "<f"]),
    (triggered(excludes=["1;"]), ["<fa1;"], ["1;", "<fa1;1;"]),
    (triggered(at_least_one=True), ["<fa1;", "<fa1;x<fb2;y"], ["", "x<fa1;"]),
    (triggered(stop_after_first=True), ["x", "x<fa1;"], ["<fa1;x", "<fa1;<fb2;"]),
    (triggered(at_least_one=True, stop_after_first=True), ["<fb1;"], ["", "x<fa1;", "<fa1;x"]),
    (separated(), ["", "a1;,b2;"], ["a1;b2;", "a1;,"]),
    (separated(at_least_one=True, stop_after_first=True), ["b1;"], ["", "a1;,b2;"]),
    ({"type": "dispatch", "rules": [["#", DIGIT]]}, ["a#1b#2c"], ["a#b"]),
    ({"type": "dispatch", "rules": [["#", DIGIT]], "loop": False}, ["a", "a#1"], ["a#1b"]),
    ({"type": "token_dispatch", "rules": [["<a>", DIGIT]]}, ["x<a>1y"], ["x<a>y"]),
    (
        {
            "type": "token_triggered_tags",
            "trigger_tokens": ["<a>"],
            "tags": [tag(token("<a>"))],
            "exclude_tokens": ["<b>"],
        },
        ["x<a>1;y"],
        ["x<a>y", "<b>"],
    ),
]


@pytest.mark.parametrize(("format", "valid", "invalid"), CASES)
def test_each_kind(format, valid, invalid):
    if format.get("syntax") == "lark":
        pytest.importorskip("lark")
    grammar = Grammar.from_structural_tag({"type": "structural_tag", "format": format})
    assert [text for text in valid + invalid if grammar.matches(text)] == valid


@pytest.mark.parametrize("triggers", [["aa"], ["aba"], ["ab", "ba"], ["aab", "ab"], ["abb", "b"]])
def test_a_trigger_takes_effect_where_it_first_occurs(triggers):
    grammar = Grammar.from_structural_tag(
        {"type": "dispatch", "rules": [[trigger, const("c")] for trigger in triggers]}
    )

    def is_valid(text):
        ends = [text.index(trigger) + len(trigger) for trigger in triggers if trigger in text]
        return not ends or (text[min(ends) :].startswith("c") and is_valid(text[min(ends) + 1 :]))

    for length in range(8):
        for text in map("".join, itertools.product("abc", repeat=length)):
            assert grammar.matches(text) == is_valid(text), text


def test_the_older_form_and_files(tmp_path):
    structure = {"begin": "<function=f>", "schema": POINT, "end": "</function>"}
    older = {"type": "structural_tag", "structures": [structure], "triggers": ["<function="]}
    path = tmp_path / "tag.json"
    path.write_bytes(codecs.BOM_UTF8 + json.dumps(older, indent=1).replace("\n", "\r\n").encode())
    for source in (older, json.dumps(older), path):
        grammar = Grammar.from_structural_tag(source)
        assert grammar.matches('Hi <function=f>{"x": 1}</function>.')
        assert not grammar.matches('Hi <function=g>{"x": 1}</function>.')


def test_special_tokens_by_id_and_by_name():
    names = {"<|a|>": 257, "[B]": 258}
    vocab = jk.Vocabulary([*BYTES, None, None, None, None], stop_tokens=256, special_tokens=names)
    by_id = {"type": "token_dispatch", "rules": [[259, tag("x<|a|>y", TEXT, "[B]")]]}
    guide = jk.Guide(vocab, [Grammar.from_structural_tag(by_id)])
    row = [*b"hi", 259, *b"x", 257, *b"yz", 258, 256]
    assert feed(guide, guide.start(0), row).status == jk.Status.FINISHED
    assert feed(guide, guide.start(0), [259, *b"z"]).status == jk.Status.REJECTED


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ({"type": "exclude_token"}, "#/format/type: 'exclude_token' cannot be enforced"),
        (TEXT | {"max_tokens": 3}, "#/format/max_tokens: 3 cannot be enforced"),
        ({"type": "any_tokens", "exclude_tokens": [3]}, "exclude_tokens: [3] cannot be enforced"),
        (schema(any_order=True), "any_order: True cannot be enforced"),
        (schema(excludes=["a"]), "excludes: ['a'] cannot be enforced"),
        (schema(style="glm_xml"), "must be 'json' or 'qwen_xml' or 'gemma', got 'glm_xml'"),
        (schema(json_schema=False), "#/format/json_schema: nothing that can be written"),
        (tag("a", schema(json_schema={"type": 1})), "#/format/content/json_schema: #/type: must"),
        ({"type": "maybe"}, "#/format/type: there is no format 'maybe'"),
        (TEXT | {"min_chars": 1}, "#/format/min_chars: this field is not known"),
        (TEXT | {"excludes": [""]}, "excludes/0: must be a string that is not empty"),
        ({"type": "const_string"}, "#/format/value: must be a string, got None"),
        (const("\ud800"), "no lone surrogate"),
        ({"type": "or", "elements": [1]}, "#/format/elements/0: must be an object, got 1"),
        ({"type": "repeat", "content": DIGIT, "min": 2, "max": 1}, "max: must be -1, or 2 or more"),
        ({"type": "regex", "pattern": "("}, "#/format/pattern: "),
        ({"type": "grammar", "grammar": "root ::= x"}, "#/format/grammar: "),
        ({"type": "dispatch", "rules": [["a"]]}, "#/format/rules/0: must be a pair"),
        (token(-1), "must be a token id"),
        (triggered(triggers=["<g"]), "tags/0/begin: must start with exactly one of the triggers"),
        (triggered(triggers=["<", "<f"]), "'<fa' starts with 2"),
    ],
)
def test_refusals(format, message):
    with pytest.raises(GrammarError, match=re.escape(message)):
        Grammar.from_structural_tag({"type": "structural_tag", "format": format})


def test_deep_nesting_is_refused():
    format = DIGIT
    for _ in range(10_000):
        format = {"type": "optional", "content": format}
    with pytest.raises(GrammarError, match="nests deeper than the limit"):
        Grammar.from_structural_tag(format)
