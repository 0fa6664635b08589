"""What a server does between steps: new grammars, more room, and picking rows."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import Grammar, GrammarError, Guide, Status
from support.guide import SPECIAL, STOP, allowed_ids, feed, vocabulary

AB, CD = Grammar.from_choices(["ab"]), Grammar.from_choices(["cd"])
NUMBERS = Grammar.from_json_schema({"type": "array", "items": {"type": "integer"}, "minItems": 2})
KINDS = {
    "one row": Grammar.from_choices(["a"]),
    "regex": Grammar.from_regex(r"[a-c]+é|\d{2}"),
    "schema": NUMBERS,
    "special token": Grammar.text_until(SPECIAL) + NUMBERS,
    "starts with a space": Grammar.from_regex(" ?a| b"),
    "recursive": Grammar.from_gbnf('root ::= " "? "(" root ")" | "a"'),
}
each_kind = pytest.mark.parametrize("grammar", KINDS.values(), ids=KINDS)


def test_replace_in_place_gives_the_same_guide_in_the_old_ones_memory():
    old = Guide(vocabulary(), [AB, AB], capacity=4096).replace(0, AB)
    expected, state = old.replace(1, CD), old.start([0, 1])
    address = old._tables.unsafe_buffer_pointer()
    new = old.replace(1, CD, donate=True)
    assert old._tables.is_deleted() and new._tables.unsafe_buffer_pointer() == address
    jax.tree.map(np.testing.assert_array_equal, new, expected)
    assert new.advance(state, ord("a")).status.tolist() == [Status.RUNNING, Status.REJECTED]
    for use in (lambda: old.replace(0, AB), lambda: old.start(0), lambda: old.bitmask(state)):
        with pytest.raises(ValueError, match="guide was donated"):
            use()


def test_a_replace_that_fails_does_not_take_the_guide():
    guide = Guide(vocabulary(), [AB], capacity=2048)
    with pytest.raises(GrammarError, match="capacity"):
        guide.replace(0, Grammar.from_regex("a{1000}"), donate=True)
    assert allowed_ids(guide, guide.start(0)) == {ord("a")}


def test_live_rows_go_on_after_a_resize():
    guide = Guide(vocabulary(), [AB, AB], capacity=4096).replace(1, NUMBERS)
    state = feed(guide, guide.start(1), b"[1")
    larger = guide.resize(3, 1 << 16)
    assert (larger.capacity, larger.resize(slots=4).capacity) == (1 << 16, 1 << 16)
    assert feed(larger, state, [*b",2]", STOP]).status == Status.FINISHED
    assert feed(larger, larger.start(2), [*b"any", STOP]).status == Status.FINISHED
    assert feed(larger.resize(1), state, b",").status == Status.REJECTED
    jax.tree.map(np.testing.assert_array_equal, larger.resize(2, 4096), guide)


@each_kind
def test_capacity_shrinks_as_far_as_the_grammar_allows(grammar):
    guide, needed = Guide(vocabulary(), [None, grammar]), grammar._automaton.table.nbytes
    exact = Guide(vocabulary(), [None, grammar], capacity=needed)
    jax.tree.map(np.testing.assert_array_equal, guide.resize(capacity=needed), exact)
    with pytest.raises(GrammarError, match=f"resize: slot 1 needs .* capacity={needed} or more"):
        guide.resize(capacity=needed - 32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"slots": 0}, ValueError, "slots must be at least 1"),
        ({"slots": [0, 1]}, TypeError, "slots must be a static int"),
        ({"capacity": 2**40}, ValueError, "capacity must be 1 to"),
    ],
)
def test_bad_sizes(options, error, message):
    with pytest.raises(error, match=f"Guide.resize: {message}"):
        Guide(vocabulary(), [AB]).resize(**options)


def test_resize_cannot_be_traced():
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda guide: guide.resize(2), Guide(vocabulary(), [AB]))


@pytest.mark.parametrize("without", [b"", b"0123456789"])
def test_the_least_budget_is_the_least_that_starts(without):
    guide = Guide(vocabulary(without=without), [AB, NUMBERS, None], capacity=1 << 14)
    slots = np.int32([[0, 1, 2]])
    least = jax.jit(Guide.least_budget)(guide, slots)
    assert (least.shape, least.dtype) == (slots.shape, jnp.int32)
    assert (guide.start(slots, max_tokens=least).status == Status.RUNNING).all()
    assert (guide.start(slots, max_tokens=least - 1).status == Status.STUCK).all()
    assert guide.least_budget([-1, 3]).tolist() == [-1, -1]


@each_kind
def test_leading_space_adds_one_optional_space(grammar):
    guide = Guide(vocabulary(), [grammar, None], capacity=1 << 16, leading_space=True)
    guide = pickle.loads(pickle.dumps(guide)).replace(1, grammar)
    plain = Guide(vocabulary(), [grammar, " " + grammar], capacity=1 << 16)
    for text in (b"", b" ", b"  ", b"a", b" a", b"  a", b" [1"):
        states = [feed(plain, plain.start(slot), text) for slot in (0, 1)]
        expected = set().union(*(allowed_ids(plain, s) for s in states if not s.done)) or {STOP}
        for slot in (0, 1):
            assert allowed_ids(guide, feed(guide, guide.start(slot), text)) == expected
    assert guide.least_budget(0) == plain.least_budget(0)


def test_leading_space_is_refused_where_a_space_opens_a_frame():
    grammar = Grammar.from_gbnf('root ::= " " root "!" | "a"')
    with pytest.raises(GrammarError, match=r"grammars\[0\]: leading_space cannot be held"):
        Guide(vocabulary(), [grammar], leading_space=True)


def test_an_export_keeps_leading_space():
    pytest.importorskip("flatbuffers")
    guide = Guide(vocabulary(), [AB], capacity=4096, leading_space=True)
    stored = jax.export.export(jax.jit(lambda guide: guide))(guide).serialize()
    guide = jax.export.deserialize(stored).call(guide).replace(0, CD)
    assert feed(guide, guide.start(0), [*b" cd", STOP]).status == Status.FINISHED


@pytest.mark.parametrize(
    "index",
    [
        1,
        -1,
        np.s_[:, 1:],
        np.s_[..., 0],
        np.s_[None],
        (1, 2),
        np.int32([1, 1, 0]),
        np.eye(2, 3) > 0,
    ],
    ids=repr,
)
def test_a_state_is_indexed_along_its_rows(index):
    guide = Guide(vocabulary(), [Grammar.from_choices([c]) for c in "abcdef"], capacity=4096)
    state = guide.start(np.arange(6).reshape(2, 3))
    expected = guide.start(np.arange(6).reshape(2, 3)[index])
    jax.tree.map(np.testing.assert_array_equal, state[index], expected)


def test_a_states_words_cannot_be_indexed_or_iterated():
    state = Guide(vocabulary(), [AB], capacity=4096).start([0, 0])
    with pytest.raises(IndexError, match="Too many indices"):
        state[0, 0]
    with pytest.raises(TypeError, match="not iterable"):
        list(state)


def test_grammars_with_the_same_table_are_equal():
    again = Grammar.from_choices(["ab"])
    assert again == AB != CD and AB != "ab"
    assert {AB: 0, CD: 1}[pickle.loads(pickle.dumps(again))] == 0
    assert Grammar.marker("ab") != AB and Grammar.token(1) != Grammar.token(2)
