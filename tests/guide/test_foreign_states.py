"""A row goes on only where its slot holds the grammar and the vocabulary that it started with."""

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import Grammar, Guide, Status
from support.guide import (
    STOP,
    advance,
    allowed,
    feed,
    reference_advance,
    reference_bitmask,
    unpack,
    vocabulary,
)

VOCAB = vocabulary(size=400)
# Their tables have the same shape, so a state of one is a valid offset into the other.
AB, CD = Grammar.from_choices(["ab"]), Grammar.from_choices(["cd"])

both_back_ends = pytest.mark.parametrize(
    ("masks_of", "step"),
    [(allowed, advance), (lambda *args: unpack(reference_bitmask(*args)), reference_advance)],
    ids=["kernel", "reference"],
)


def guide_of(grammar, vocab=VOCAB):
    return Guide(vocab, [grammar], capacity=4096)


def changed(tokens=VOCAB.tokens, stop_tokens=STOP, size=VOCAB.size):
    return jk.Vocabulary(tokens, stop_tokens=stop_tokens, size=size)


def after_a(guide):
    """A row for each token that might come next."""
    return advance(guide, guide.start([0] * 3), [ord("a")] * 3), np.int32([*b"bd", STOP])


SWAPPED = [*VOCAB.tokens[:98], b"d", b"c", b"b", *VOCAB.tokens[101:]]
DIFFERENT = {
    "grammar": lambda: (guide_of(AB), guide_of(CD)),
    "same first byte": lambda: (guide_of(AB), guide_of(Grammar.from_choices(["ad"]))),
    "to unconstrained": lambda: (guide_of(AB), guide_of(None)),
    "from unconstrained": lambda: (guide_of(None), guide_of(AB)),
    "order of slots": lambda: (guide_of(AB), Guide(VOCAB, [CD, AB], capacity=4096)),
    "one parent": lambda: (guide_of(None).replace(0, AB), guide_of(None).replace(0, CD)),
    "replaced by itself": lambda: (guide_of(AB), guide_of(AB).replace(0, AB)),
    "replaced and put back": lambda: (guide_of(AB), guide_of(AB).replace(0, CD).replace(0, AB)),
    "order of tokens": lambda: (guide_of(AB), guide_of(AB, changed(tokens=SWAPPED))),
    "stop tokens": lambda: (guide_of(AB), guide_of(AB, changed(stop_tokens=[STOP, STOP + 1]))),
    "unconstrained vocabulary": lambda: (guide_of(None), guide_of(None, changed(tokens=SWAPPED))),
}


@both_back_ends
@pytest.mark.parametrize("difference", DIFFERENT)
def test_a_row_from_a_different_guide_is_rejected(difference, masks_of, step):
    own, other = DIFFERENT[difference]()
    state, tokens = after_a(own)
    assert advance(own, state, tokens).status[0] == Status.RUNNING
    for mask in masks_of(other, state):
        assert tuple(np.flatnonzero(mask)) == other._vocabulary.stop_tokens
    assert (step(other, state, tokens).status == Status.REJECTED).all()


@both_back_ends
def test_every_word_of_the_fingerprint_counts(masks_of, step):
    guide = guide_of(AB)
    (own,), (other,) = (jax.tree.leaves(g.start(0)) for g in (guide, guide_of(CD)))
    words = np.flatnonzero(own != other)
    assert len(words) == 4
    for word in words:
        state = jk.GuideState(own.at[word].set(other[word]))
        assert np.flatnonzero(masks_of(guide, state)).tolist() == [STOP]
        assert step(guide, state, np.int32(ord("a"))).status == Status.REJECTED


EQUAL = {
    "rebuilt": lambda: (guide_of(AB), guide_of(Grammar.from_choices(["ab"]), changed())),
    "other slots and capacity": lambda: (guide_of(AB), Guide(VOCAB, [AB, CD]).replace(1, None)),
    "replaced alike": lambda: (guide_of(None).replace(0, AB), guide_of(CD).replace(0, AB)),
}


@both_back_ends
@pytest.mark.parametrize("likeness", EQUAL)
def test_a_row_goes_on_with_an_equal_guide(likeness, masks_of, step):
    own, other = EQUAL[likeness]()
    state, tokens = after_a(own)
    assert np.flatnonzero(masks_of(other, state)[0]).tolist() == [ord("b")]
    assert step(other, state, tokens).done.tolist() == [False, True, True]


def test_done_rows_keep_their_status_and_reset_rows_belong_to_the_new_guide():
    own, other = guide_of(AB), guide_of(CD)
    finished = feed(own, own.start(0), [*b"ab", STOP])
    assert advance(other, finished, STOP).status == Status.FINISHED
    state = other.reset(own.start([0, 0]), np.array([True, False]), 0)
    assert advance(other, state, [*b"cc"]).status.tolist() == [Status.RUNNING, Status.REJECTED]
