"""`min_tokens`, and `steered`, each against the masks of a row that has no such limit."""

import random

import jax
import numpy as np
import pytest

from jaxkern import Grammar, GrammarError, Guide, GuideState, Status
from jaxkern._guide import row
from jaxkern.grammar import _table
from support.guide import (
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
from support.helpers import assert_same

SLOTS = np.arange(18) % 6


@pytest.fixture(scope="module")
def guide():
    grammars = [
        Grammar.from_choices(["yes", "yes please", "no", "x" * 150]),
        Grammar.from_regex(".{0,30}"),
        Grammar.from_json_schema({"type": "array", "items": {"type": "string", "maxLength": 3}}),
        Grammar.token(SPECIAL).repeat(0, 4),
        Grammar.from_choices(["no"]),
        None,
    ]
    return Guide(vocabulary(), grammars, capacity=1 << 18)


def test_steered_is_true_once_the_budget_has_masked_a_token(guide, rng):
    free = guide.start(SLOTS)
    start = guide.start(
        SLOTS, max_tokens=np.int32([1, 2, 2, 1, 2, 1, 4, 6, 5, 4, 3, 3, *[160] * 6])
    )
    expected = np.asarray(start.status) == Status.STUCK
    for step, (state, masks, tokens) in enumerate(random_steps(guide, start, rng)):
        expected |= ~np.asarray(state.done) & (masks != allowed(guide, free)).any(axis=1)
        free, after = advance(guide, free, tokens), advance(guide, state, tokens)
        assert np.asarray(after.steered)[expected].all()
        if step < 8:
            jax.tree.map(assert_same, reference_advance(guide, state, tokens), after)
    assert expected.sum() > 6 and not free.steered.any()
    assert (np.asarray(after.steered) & ~expected).sum() <= 3
    assert not guide.reset(after, True, 4, max_tokens=9).steered.any()


def check_reach(guide, rng, steps=25):
    """At each step of some rows, the least budget that the masks would ignore does mask nothing."""
    max_need, depth_limit, frame_tokens = np.asarray(guide._tables[0, _table.MAX_NEED :][:3])
    walks = random_steps(guide, guide.start(np.zeros(16, int)), rng)
    for _, (state, masks, _) in zip(range(steps), walks, strict=False):
        words = np.array(state._words)
        reach, depth = words[:, row.REACH], words[:, row.DEPTH]
        by_tokens = np.where(
            depth < depth_limit, reach + (reach > 0) * depth * frame_tokens, 1 << 30
        )
        words[:, row.BUDGET] = np.minimum(max_need + 2, by_tokens)
        np.testing.assert_array_equal(allowed(guide, GuideState(words)), masks)


def random_grammar(seed):
    """Or None. They take turns: a schema, one in any order, a composition, and GBNF."""
    from support.fuzz import compositions, gbnf_grammars, key_orders
    from support.random_json import random_schema

    rng = random.Random(seed)
    makers = [
        lambda: Grammar.from_json_schema(random_schema(rng), extra_properties=rng.random() < 0.5),
        lambda: key_orders.compiled(**key_orders.draw(rng, large=False))[0],
        lambda: compositions.grammar_of(compositions.draw(rng, large=False)["tree"]),
        lambda: Grammar.from_gbnf(gbnf_grammars.draw(rng, large=False)["text"]),
    ]
    try:
        return makers[seed % len(makers)]()
    except GrammarError:
        return None


@pytest.mark.filterwarnings("ignore")
def test_a_budget_is_ignored_only_where_it_would_mask_nothing(rng):
    guide = Guide(vocabulary(2500), [None], capacity=4 << 20)
    grammars = list(filter(None, map(random_grammar, range(100, 112))))
    assert len(grammars) > 6
    for grammar in grammars:
        check_reach(guide.replace(0, grammar), rng)


def test_min_tokens_masks_stop_tokens_unless_nothing_else_is_allowed(guide, rng):
    minimums, budgets = np.repeat([1, 3, 99], 6), np.repeat([6, 6, 5], 6)
    plain = guide.start(SLOTS, max_tokens=budgets)
    start = guide.reset(plain, True, SLOTS, max_tokens=budgets, min_tokens=minimums)
    stops, held = np.full(len(SLOTS), STOP, np.int32), 0
    for step, (state, masks, tokens) in enumerate(random_steps(guide, start, rng)):
        expected = allowed(guide, plain)
        is_held = (step < minimums) & (expected.sum(axis=1) > 1) & expected[:, STOP]
        expected[is_held, STOP] = False
        held += is_held.sum()
        np.testing.assert_array_equal(masks, expected)
        for at in range(step % 3, len(SLOTS), 3):  # A GPU has another kernel for a single row.
            np.testing.assert_array_equal(allowed(guide, jax.device_get(state)[at]), expected[at])
        np.testing.assert_array_equal(unpack(reference_bitmask(guide, state)), expected)
        stopped = advance(guide, state, stops)
        np.testing.assert_array_equal(stopped.status == Status.FINISHED, expected[:, STOP])
        jax.tree.map(assert_same, reference_advance(guide, state, stops), stopped)
        plain = advance(guide, plain, tokens)
    assert held > 15


def test_min_tokens_does_not_count_the_stop_token(guide):
    state = feed(guide, guide.start(5, min_tokens=2), b"a")
    assert STOP not in allowed_ids(guide, state)
    assert STOP in allowed_ids(guide, feed(guide, state, b"b"))
    with pytest.raises(ValueError, match=r"Guide\.start: min_tokens"):
        guide.start([0, 0], min_tokens=[1, 2, 3])
