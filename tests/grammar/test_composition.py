"""Grammars put together from other grammars, text and markers."""

import functools
import itertools
import json
import operator
import pickle

import pytest

from jaxkern import Grammar, GrammarError
from jaxkern.grammar._limits import DEFAULT_CAPACITY
from support.time_limit import processor_seconds

STRING = {"type": "string"}
DIGIT = Grammar.from_regex("[0-9]")
TREE = {"type": "array", "items": {"anyOf": [STRING, {"$ref": "#"}]}}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def call_schema(number):
    kinds = [STRING, {"type": "integer"}, {"type": "array", "items": STRING}, {"enum": ["a", "b"]}]
    arguments = {f"argument_{number}_{k}": kinds[k % 4] for k in range(5)}
    return closed(name={"const": f"tool_{number}"}, arguments=closed(**arguments))


def call(number, text="x"):
    arguments = {f"argument_{number}_{k}": [text, 1, [text], "a"][k % 4] for k in range(5)}
    return json.dumps({"name": f"tool_{number}", "arguments": arguments})


def texts_of(grammar, letters, longest):
    lengths = range(longest + 1)
    texts = ("".join(text) for n in lengths for text in itertools.product(letters, repeat=n))
    return set(filter(grammar.matches, texts))


@pytest.mark.parametrize(
    ("build", "texts"),
    [
        (lambda: ".*" + DIGIT, {".*1"}),
        (lambda: DIGIT + "" + "*", {"1*"}),
        (lambda: "." | DIGIT | "", {".", "1", ""}),
        (lambda: Grammar.sequence(iter([".", DIGIT, DIGIT])), {".11"}),
        (lambda: Grammar.sequence([]), {""}),
        (lambda: Grammar.one_of(["*", DIGIT, "**"]), {"*", "1", "**"}),
        (lambda: DIGIT.optional(), {"", "1"}),
        (lambda: DIGIT.repeat(), {"1" * n for n in range(6)}),
        (lambda: DIGIT.repeat(0, 0), {""}),
        (lambda: DIGIT.repeat(2, separator="."), {"1.1", "1.1.1"}),
        (lambda: DIGIT.repeat(max=2, separator="*" | DIGIT), {"", "1", "1*1", "111"}),
        (lambda: DIGIT.optional().repeat(2, 2, separator="."), {".", "1.", ".1", "1.1"}),
        (lambda: Grammar.marker(".*") + DIGIT, {".*1"}),
    ],
)
def test_each_way_to_combine(build, texts):
    assert texts_of(build(), ".*1", 5) == texts


@pytest.mark.parametrize("markers", [[], ["a"], ["aab", "ba"], ["abab", "b", "é"], ["aéa", "éé"]])
def test_any_text_holds_no_marker(markers):
    every = texts_of(Grammar.from_regex(".*"), "abé", 6)
    wanted = {text for text in every if not any(marker in text for marker in markers)}
    assert texts_of(Grammar.any_text(excluding=markers), "abé", 6) == wanted


def test_optional_reasoning_is_exact_before_a_schema_of_fixed_depth():
    grammar = (Grammar.text_until("</think>") | "") + Grammar.from_json_schema(call_schema(0))
    answer = call(0, "</think>{")
    assert grammar.matches(answer)
    for cut in range(answer.index("</think>")):
        assert grammar.matches(f"{answer[:cut]}</think>{answer}")
        assert not grammar.matches(f"{answer[:cut]}</think>")


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        ({}, '{"a": [[{"b": "</think>{"}]]}'),
        (TREE, '[[["<call>[", []]]]'),
        ({"type": "array", "items": STRING | {"maxLength": 9}, "maxItems": 2}, '["</think>["]'),
    ],
)
def test_reasoning_free_text_and_calls_combine_with_any_schema(schema, answer):
    value = Grammar.from_json_schema(schema)
    reasoning = Grammar.text_until("</think>").optional()
    calls = (Grammar.marker("<call>") + value + Grammar.marker("</call>")).repeat()
    reply = reasoning + Grammar.any_text(excluding=["<call>"]) + calls
    called = f"<call>{answer}</call>"
    for thought in ["", "so</think>", '[["a", oops</think>', "<call>[[}</think>"]:
        assert (reasoning + value).matches(thought + answer)
        assert reply.matches(f"{thought}Well: {called}{called}")
        assert not reply.matches(f"{thought}{called}<call>{answer[:2]}")
    assert (Grammar.any_text() + value).matches(f"see [x] or [[ then {answer}")
    either = Grammar.any_text(excluding=["<"]) | value
    assert either.matches(answer) and either.matches("[[[") and not either.matches("[[[<")


def test_a_hundred_tools_fit_the_default_capacity():
    tools = [Grammar.from_json_schema(call_schema(n)) for n in range(100)]
    with processor_seconds(4):
        calls = Grammar.sequence(["<call>", Grammar.one_of(tools), "</call>"]).repeat()
        reasoning = Grammar.text_until("</think>").optional()
        reply = Grammar.sequence([reasoning, Grammar.any_text(excluding=["<call>"]), calls])
    assert reply._automaton.table.nbytes <= DEFAULT_CAPACITY
    assert reply.matches(f"Hm</think>So<call>{call(99)}</call><call>{call(7)}</call>")
    assert not reply.matches(f"<call>{call(100)}</call>")


@pytest.mark.parametrize("fold", [operator.or_, lambda a, b: b | a])
def test_a_chain_of_alternatives_takes_linear_time(fold):
    tools = [Grammar.from_json_schema(call_schema(n)) for n in range(50)]
    with processor_seconds(1):
        grammar = pickle.loads(pickle.dumps(functools.reduce(fold, tools)))
        assert all(grammar.matches(call(n)) for n in range(50))
    assert not grammar.matches(call(50))
    assert grammar._automaton.table.nbytes == Grammar.one_of(tools)._automaton.table.nbytes


def test_an_alternative_raises_its_own_errors():
    short = Grammar.from_json_schema(STRING | {"maxLength": 5})
    with pytest.raises(GrammarError, match="cannot be combined exactly"):
        short | '"' + Grammar.from_json_schema(TREE)
    nth_last = [Grammar.from_regex(f"[ab]*a[ab]{{7}}|([ab]{{{n}}})*") for n in (11, 13, 17)]
    with pytest.raises(GrammarError, match=r"^a \| b: .*limit"):
        functools.reduce(operator.or_, nth_last)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: 1 | DIGIT, TypeError, "unsupported operand"),
        (lambda: DIGIT + "\ud800", GrammarError, "b has a lone surrogate"),
        (lambda: "\ud800" | DIGIT, GrammarError, "lone surrogate"),
        (lambda: Grammar.sequence("ab"), TypeError, "parts must be a list of Grammar or str"),
        (lambda: Grammar.one_of([DIGIT, {}]), TypeError, r"parts\[1\] must be a Grammar or a str"),
        (lambda: Grammar.one_of([]), GrammarError, "empty"),
        (lambda: Grammar.marker(""), GrammarError, "marker: name is empty"),
        (lambda: Grammar.marker(7), TypeError, "must be a str"),
        (lambda: Grammar.any_text(excluding="<a>"), TypeError, "list of str"),
        (lambda: Grammar.any_text(excluding=["a", ""]), GrammarError, r"excluding\[1\] is empty"),
        (lambda: Grammar.any_text(excluding=["a" * 10**6]), GrammarError, "^any_text: .*limit"),
        (lambda: DIGIT.repeat(-1), GrammarError, "min must be at least 0"),
        (lambda: DIGIT.repeat(3, 2), GrammarError, "max must be at least 3"),
        (lambda: DIGIT.repeat(1.0), TypeError, "min must be an int"),
        (lambda: DIGIT.repeat(separator=None), TypeError, "separator must be a Grammar or a str"),
        (lambda: DIGIT.repeat(10**30), GrammarError, "^repeat: .*limit"),
    ],
)
def test_bad_input(build, error, message):
    with processor_seconds(5), pytest.raises(error, match=message):
        build()
