"""Markers against a vocabulary, and composed grammars through the kernels."""

import random

import numpy as np
import pytest

import jaxkern as jk
from jaxkern import Grammar
from support.fuzz import compositions
from support.guide import (
    BYTES,
    OTHER_SPECIAL,
    SPECIAL,
    STOP,
    advance,
    allowed,
    allowed_ids,
    feed,
    random_steps,
    reference_advance,
    reference_bitmask,
    unpack,
    vocabulary,
)

YES = Grammar.from_choices(["y"])


def named(names, stop_tokens=(STOP,), **options):
    tokens = vocabulary(**options).tokens
    return jk.Vocabulary(tokens, stop_tokens=stop_tokens, special_tokens=names)


def status_after(guide, tokens):
    return feed(guide, guide.start(0), tokens).status


@pytest.mark.parametrize("is_special", [False, True])
@pytest.mark.parametrize("build", [Grammar.marker, Grammar.text_until])
def test_a_marker_is_its_text_or_its_special_token(build, is_special):
    vocab = named({"</think>" if is_special else "<other>": SPECIAL})
    grammar = build("</think>") + YES
    added_token = vocab.tokens.index(b"</think>")
    for guide in (jk.Guide(vocab, [grammar]), jk.Guide(vocab, [None]).replace(0, grammar)):
        assert status_after(guide, [*b"</think>y", STOP]) == jk.Status.FINISHED
        assert status_after(guide, [added_token, *b"y", STOP]) == jk.Status.FINISHED
        assert (SPECIAL in allowed_ids(guide, guide.start(0))) == is_special
        assert (status_after(guide, [SPECIAL, *b"y", STOP]) == jk.Status.FINISHED) == is_special
        assert status_after(guide, [-1]) == jk.Status.REJECTED


def test_the_special_token_ends_free_text_halfway_through_its_spelling():
    guide = jk.Guide(named({"</think>": SPECIAL}), [Grammar.text_until("</think>") + YES])
    assert allowed_ids(guide, feed(guide, guide.start(0), [*b"a</thi", SPECIAL])) == {ord("y")}


def test_free_text_holds_no_special_token():
    guide = jk.Guide(named({"<a>": SPECIAL}), [Grammar.any_text(excluding=["<a>"])])
    assert not {SPECIAL, OTHER_SPECIAL} & allowed_ids(guide, guide.start(0))


def test_a_token_may_be_named_by_its_id_and_by_markers():
    grammar = (
        Grammar.token(SPECIAL) + "1" | Grammar.marker("<a>") + "2" | Grammar.marker("<b>") + "3"
    )
    guide = jk.Guide(named({"<a>": SPECIAL, "<b>": SPECIAL}), [grammar])
    assert allowed_ids(guide, feed(guide, guide.start(0), [SPECIAL])) == set(b"123")


def test_a_marker_that_is_a_stop_token_lets_the_row_stop_where_it_ends_the_text():
    vocab = named({"<|call|>": SPECIAL}, stop_tokens=[STOP, SPECIAL])
    call = Grammar.marker("<|call|>")
    guide = jk.Guide(vocab, [Grammar.sequence(["a", call, "b", call])])
    assert allowed_ids(guide, feed(guide, guide.start(0), b"a")) == {ord("<")}
    assert status_after(guide, [*b"a<|call|>b", SPECIAL]) == jk.Status.FINISHED


def test_a_special_token_stands_in_for_bytes_that_the_vocabulary_lacks():
    grammar = Grammar.marker("<|>") + YES
    guide = jk.Guide(named({"<|>": SPECIAL}, without=b"|"), [grammar])
    assert allowed_ids(guide, guide.start(0, max_tokens=3)) == {SPECIAL}
    with pytest.raises(jk.GrammarError, match="cannot spell"):
        jk.Guide(named({}, without=b"|"), [grammar])


def test_a_token_may_run_on_from_bounded_text_into_what_follows():
    vocab = jk.Vocabulary([*BYTES, None, b"xyab"], stop_tokens=[STOP])
    guide = jk.Guide(vocab, [Grammar.from_regex(".{2}") + "ab"])
    assert 257 in allowed_ids(guide, guide.start(0))


def check_random_rows(seed, count):
    """Rows on different grammars, with the least budgets and more, all finish with valid text."""
    rng = random.Random(seed)
    trees, grammars = [], []
    while len(trees) < count:
        tree = compositions.draw(rng, large=False)["tree"]
        try:
            grammars.append(compositions.grammar_of(tree))
        except jk.GrammarError:
            continue
        trees.append(tree)
    vocab = named({"</think>": SPECIAL, "[T]": OTHER_SPECIAL}, extra=300)
    guide = jk.Guide(vocab, grammars, capacity=8 << 20)
    slots = np.arange(4 * count) % count
    least = [np.argmin(guide.start(np.full(200, s), max_tokens=np.arange(200)).done) for s in slots]
    budgets = least + np.repeat([0, 3, 12, 40], count)
    steps = list(
        random_steps(guide, guide.start(slots, max_tokens=budgets), np.random.default_rng(0))
    )
    for state, masks, tokens in steps[:24:4]:
        assert (masks == unpack(reference_bitmask(guide, state))).all()
        assert (
            allowed(guide, reference_advance(guide, state, tokens))
            == allowed(guide, advance(guide, state, tokens))
        ).all()
    assert (advance(guide, steps[-1][0], steps[-1][2]).status == jk.Status.FINISHED).all()
    rows = np.stack([tokens for _, _, tokens in steps], axis=1)
    for row, slot, budget in zip(rows, slots, budgets, strict=True):
        assert STOP in row[:budget]
        if not {SPECIAL, OTHER_SPECIAL} & set(row):
            assert compositions.is_in(trees[slot], vocab.decode(row))


def test_random_compositions_finish_within_their_budgets():
    check_random_rows(seed=0, count=8)
