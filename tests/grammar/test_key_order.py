"""Keys in any order, `uniqueItems` and large minimums: the rules that keep state in their frame."""

import itertools
import json
import random
import re

import numpy as np
import pytest

import jaxkern as jk
from jaxkern import Grammar
from jaxkern.grammar import _limits
from jaxkern.grammar._frontends import json_schema
from support.guide import generate, vocabulary
from support.oracles.json_schema import Judge

pytestmark = pytest.mark.filterwarnings("error")
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def record(names, required=(), **more):
    properties = dict.fromkeys(names, INTEGER)
    return {"type": "object", "properties": properties, "required": [*required], **more}


def in_any_order(schema, **options):
    return Grammar.from_json_schema(schema, key_order="any", **options)


def written(names):
    return "{" + ", ".join(f"{json.dumps(name)}: 1" for name in names) + "}"


@pytest.mark.parametrize("extra_properties", [False, True])
@pytest.mark.parametrize("more", [{}, {"maxProperties": 3}, {"minProperties": 3}])
def test_just_the_valid_sequences_of_keys_match(more, extra_properties):
    declared = ["ab", "a", "é", "è"]
    grammar = in_any_order(record(declared, ["a", "è"], **more), extra_properties=extra_properties)
    for count in range(6):
        for names in itertools.product([*declared, "abc"], repeat=count):
            if names.count("abc") > 1 or (more.get("minProperties") and "abc" in names):
                continue
            is_valid = (
                len(set(names)) == count
                and {"a", "è"} <= set(names)
                and more.get("minProperties", 0) <= count <= more.get("maxProperties", 5)
                and (extra_properties or "abc" not in names)
            )
            assert grammar.matches(written(names)) == is_valid, names


def test_64_keys_hold_and_65_keep_their_order():
    names = [f"key{n}" for n in range(65)]
    grammar = in_any_order(record(names[:64], names[:64]))
    shuffled = random.Random(0).sample(names[:64], 64)
    assert grammar.matches(written(shuffled))
    for name in shuffled:
        assert not grammar.matches(written([other for other in shuffled if other != name]))
        assert not grammar.matches(written([*shuffled, name]))
    with pytest.warns(UserWarning, match="#/items: the keys keep their declared order.* over 64"):
        grammar = in_any_order({"type": "array", "items": record(names)})
    assert grammar.matches(f"[{written(names)}]")
    assert not grammar.matches(f"[{written(names[::-1])}]")


def test_the_branches_of_a_union_take_any_order_at_every_level():
    def branch(kind, names):
        properties = {"kind": {"const": kind}, "inner": record(names, names), "n": INTEGER}
        return {"type": "object", "properties": properties, "required": [*properties]}

    grammar = in_any_order({"oneOf": [branch("cat", "abc"), branch("dog", "abd")]})
    for kind, names, is_valid in [
        ("cat", "cba", True),
        ("dog", "dab", True),
        ("cat", "dab", False),
    ]:
        assert (
            grammar.matches(f'{{"n": 1, "inner": {written(names)}, "kind": "{kind}"}}') == is_valid
        )


def tagged(kind, names, required=()):
    schema = record(names, ["kind", *required])
    return schema | {"properties": {"kind": {"const": kind}} | schema["properties"]}


@pytest.mark.parametrize("extra_properties", [False, True])
@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_branches_that_share_a_set_each_have_their_own_required_keys(keyword, extra_properties):
    spare = [f"x{n}" for n in range(8)]
    branches = [(["a", "ab", "é", *spare], {"a", "é"}), (["ab", "b", "a"], {"ab"}), (["b"], {"b"})]
    schema = {keyword: [record(*branch) | {"additionalProperties": False} for branch in branches]}
    if keyword == "anyOf" and extra_properties:
        schema = {keyword: [record(*branch) for branch in branches]}
    is_open = "additionalProperties" not in schema[keyword][0]
    grammar = in_any_order(schema, extra_properties=extra_properties)
    for count in range(5):
        for names in itertools.product(["a", "ab", "b", "é", "x7"], repeat=count):
            matching = sum(
                required <= {*names}
                and all(names.count(name) == 1 if name in own else is_open for name in names)
                for own, required in branches
            )
            is_valid = matching == 1 or (matching and keyword == "anyOf")
            assert grammar.matches(written(names)) == is_valid, names


def test_each_branch_of_a_discriminated_union_takes_64_keys():
    names = {kind: [f"{kind}{n}" for n in range(63)] for kind in ("cat", "dog", "eel")}
    grammar = in_any_order({"oneOf": [tagged(kind, own, own) for kind, own in names.items()]})
    for kind, own in names.items():
        shuffled = random.Random(0).sample(own, 63)
        text = lambda keys, kind=kind: f'{written(keys)[:-1]}, "kind": "{kind}"}}'  # noqa: E731
        assert grammar.matches(text(shuffled)) and not grammar.matches(text(shuffled, "ant"))
        assert not grammar.matches(text(shuffled[1:]))
        assert not grammar.matches(text([*shuffled, shuffled[0]]))
    assert not grammar.matches(text([*shuffled[1:], "cat0"]))


def test_arguments_may_come_before_the_name_that_chooses_their_schema():
    def call(name, keys):
        properties = {"name": {"const": name}, "arguments": record(keys, keys[:2])}
        return {"type": "object", "properties": properties, "required": [*properties]}

    grammar = in_any_order({"anyOf": [call("f", "abcdefghij"), call("g", "jihgfedcbaz")]})
    for keys, names in [("jba", "f"), ("zij", "g"), ("ijba", "fg"), ("cb", ""), ("abz", "")]:
        texts = {n: f'{{"arguments": {written(keys)}, "name": "{n}"}}' for n in "fg"}
        assert "".join(n for n, text in texts.items() if grammar.matches(text)) == names


@pytest.mark.parametrize(
    "branches",
    [
        [record("abcdefghi", maxProperties=9), record("abcdefghj")],
        [record("abcdefghi", "abcdefghi"), record("jklmnopqr", "jklmnopqr")],
        [record("abcdefghi"), *(record([k * 40 + n for n in "123456789"]) for k in "xyz")],
    ],
    ids=["a counter", "too many disputed keys", "too much overlap"],
)
def test_a_union_that_cannot_share_a_set_keeps_the_declared_order(branches):
    with pytest.warns(UserWarning, match="keys keep their declared order"):
        grammar = in_any_order({"anyOf": branches}, extra_properties=True)
    assert grammar.matches(written("abcdefghi"))


def test_the_attempts_spend_two_limits_at_most(monkeypatch):
    left = []
    translate = json_schema.translate

    def recording(*args):
        left.append(_limits.steps_left())
        return translate(*args)

    monkeypatch.setattr(_limits, "MAX_STEPS", 200_000)
    monkeypatch.setattr(json_schema, "translate", recording)
    with pytest.warns(UserWarning, match="can have only 4 in any order"):
        grammar = in_any_order(record("abcdefgh", minProperties=3))
    assert grammar.matches(written("abc")) and not grammar.matches(written("cba"))
    first, declared, last = left
    assert first == declared == 200_000 and last < declared


def test_a_set_that_would_share_its_frame_keeps_the_declared_order():
    first, second = (in_any_order(record(names, names[:1])) for names in ("abc", "bcd"))
    for combine in (lambda: first | second, lambda: Grammar.one_of([first, "{?}", second])):
        with pytest.warns(UserWarning, match="keys keep their declared order"):
            either = combine()
        assert all(either.matches(written(names)) for names in ("abc", "ac", "bd"))
        assert not any(either.matches(written(names)) for names in ("aa", "ad", "c"))
    assert (first + "," + second | "none").matches(f"{written('cba')},{written('db')}")


@pytest.mark.parametrize("style", ["hermes", "qwen3_coder", "gemma4"])
def test_tools_take_arguments_in_any_order(style):
    from benchmarks.tool_data import written as reply_of

    tools = jk.Tools([{"name": "f", "parameters": record("abcd", "b")}], style=style)
    declared, free = (tools.grammar("required", key_order=order) for order in ("declared", "any"))
    text = reply_of(style, jk.Reply("", "", [jk.ToolCall("f", {"a": 1, "b": 1, "d": 1})]))
    swap = lambda old, new: re.sub(rf"\b{old}\b", new, text)  # noqa: E731
    assert free.matches(swap("d", "c")) and declared.matches(swap("d", "c"))
    reordered = re.sub(r"\ba\b", "c", text)
    assert free.matches(reordered) and not declared.matches(reordered)
    assert not free.matches(swap("d", "a")) and not free.matches(swap("b", "c"))


def test_keys_take_any_order_once_optional_reasoning_has_ended():
    with pytest.warns(UserWarning, match="declared order"):
        reply = Grammar.text_until("</think>").optional() + in_any_order(record("abc"))
    assert reply.matches(f"Hm.</think>{written('cba')}") and reply.matches(written("abc"))


def test_a_key_that_cannot_be_written_is_left_out():
    grammar = in_any_order(record(["\ud800", "a", "b"]), extra_properties=True)
    assert grammar.matches(written("ba")) and not grammar.matches(written(["\ud800"]))


@pytest.mark.filterwarnings("ignore:.*declared order")
def test_the_count_of_an_object_may_rule_out_some_branches_of_its_value():
    inner = {"anyOf": [record("abc", "abc"), record("bcd", "bcd")]}
    bounded = {"type": "object", "required": ["z"], "maxProperties": 4}
    schema = {"anyOf": [bounded, {"type": "object", "properties": {"v": inner}}]}
    grammar, is_valid = in_any_order(schema, extra_properties=True), Judge(schema)
    for before, names, after in itertools.product(range(5), ["cba", "dcb", "cb"], ["", "z"]):
        value = dict.fromkeys("pqrs"[:before], 1) | {"v": dict.fromkeys(names, 1)}
        text = json.dumps(value | dict.fromkeys(after, 1))
        assert grammar.matches(text) == is_valid(text), text


@pytest.mark.parametrize("prefix", ['{"é', '{"\\n', '{"id":0,"é'])
def test_a_budget_holds_after_a_union_strays_from_a_required_key(prefix):
    # The first branch is the shorter, until an undeclared key costs it a null.
    first = record(["id", "a"], ["id", "a"], additionalProperties={"type": "null"})
    schema = {"anyOf": [first, record(["id", "abc", "x"], ["id", "abc"])]}
    vocab = jk.Vocabulary([*(bytes([byte]) for byte in range(256)), b"<stop>"], stop_tokens=[256])
    guide = jk.Guide(vocab, [in_any_order(schema, extra_properties=True)])
    state = guide.start(np.zeros(24, int), max_tokens=np.arange(16, 40))
    for byte in prefix.encode():
        state = guide.advance(state, np.full(24, byte))
    is_running = np.asarray(state.status) == jk.Status.RUNNING
    assert is_running.any() and not is_running.all()
    assert np.asarray(guide.bitmask(state))[is_running].any(axis=1).all()


def test_a_union_finishes_on_any_budget_that_starts(rng):
    names = {"cat": ["name", "lives", *"abcdefgh"], "horse": ["name", "height", *"abcdefgh"]}
    schema = {"anyOf": [tagged(kind, own, own[:2]) for kind, own in names.items()]}
    grammars = [in_any_order(schema, extra_properties=extra) for extra in (False, True)]
    vocab = vocabulary(2500)
    guide = jk.Guide(vocab, [*grammars, Grammar.from_json_schema(schema)])
    least = guide.least_budget([0, 1, 2])
    assert least.max() <= least[2] + 3 < len('{"kind":"cat","name":0,"lives":0}')
    slots = np.arange(32) % 2
    texts = generate(guide, vocab, slots, least[slots] + 3 * np.arange(32), rng)
    assert all(map(Judge(schema), texts))


def test_key_order_is_checked():
    with pytest.raises(ValueError, match="from_json_schema: key_order must be 'declared' or 'any'"):
        Grammar.from_json_schema({}, key_order="sorted")


@pytest.mark.parametrize("bounds", [{}, {"minItems": 2, "maxItems": 3}])
def test_unique_items_of_64_values(bounds):
    items = INTEGER | {"minimum": 0, "maximum": 63}
    grammar = Grammar.from_json_schema({"items": items, "uniqueItems": True, **bounds})
    for count in range(5):
        for values in itertools.product([1, 10, 63, 6], repeat=count):
            fits = bounds.get("minItems", 0) <= count <= bounds.get("maxItems", 64)
            assert grammar.matches(str(list(values))) == (fits and len(set(values)) == count)
    assert grammar.matches(str(list(range(63, -1, -1)))) == (not bounds)


def test_unique_items_are_equal_whatever_their_spelling():
    items = {"enum": [1, "é", None, *"abcdefghi"]}
    grammar = Grammar.from_json_schema({"items": items, "uniqueItems": True})
    assert grammar.matches('[null, "\\u00e9" ,1.0]') and grammar.matches('["é", 1]')
    assert not grammar.matches("[1, 1.0]") and not grammar.matches('["é", "\\u00e9"]')


def test_large_minimums_take_no_states():
    text = Grammar.from_json_schema(STRING | {"minLength": 100_000, "maxLength": 100_001})
    array = Grammar.from_json_schema({"type": "array", "items": INTEGER, "minItems": 50_000})
    assert max(grammar._automaton.table.nbytes for grammar in (text, array)) < 20_000
    lengths = range(99_999, 100_003)
    assert [text.matches(f'"é\\n{"x" * (n - 2)}"') for n in lengths] == [False, True, True, False]
    assert [array.matches(str([10] * n)) for n in (0, 49_999, 50_000)] == [False, False, True]


def test_a_minimum_that_shares_its_frame_is_still_exact():
    strings = [STRING | {"minLength": 300, "maxLength": 301}, STRING | {"maxLength": 2}]
    text = Grammar.from_json_schema({"anyOf": strings})
    array = Grammar.from_json_schema({"type": "array", "items": INTEGER, "minItems": 300}) | "[1]"
    assert [n for n in range(304) if text.matches(f'"{"é" * n}"')] == [0, 1, 2, 300, 301]
    assert [n for n in range(302) if array.matches(str([1] * n))] == [1, 300, 301]
