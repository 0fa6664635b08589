"""Masks for the rules that keep a set or count towards a minimum."""

import json
import random

import jax
import numpy as np
import pytest

from jaxkern import Grammar, Guide, Status
from support.guide import (
    STOP,
    advance,
    allowed,
    allowed_ids,
    feed,
    generate,
    random_steps,
    reference_advance,
    reference_bitmask,
    unpack,
    vocabulary,
)
from support.helpers import assert_same

INTEGER = {"type": "integer"}
TAGS = {"type": "array", "items": {"enum": [1, 10, *"abcdefghi"]}, "uniqueItems": True}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "na": INTEGER, "née": TAGS, "kid": {"$ref": "#"}},
    "required": ["name", "na"],
}
WIDE = {
    "type": "object",
    "properties": {f"k{n}": {"const": 0} for n in range(64)},
    "required": ["k40"],
    "maxProperties": 9,
}


def in_any_order(schema, **options):
    return Grammar.from_json_schema(schema, key_order="any", **options)


def guide_of(*grammars, vocab=None):
    return Guide(
        vocab or vocabulary(), [*grammars, *[None] * (6 - len(grammars))], capacity=1 << 18
    )


def test_only_bytes_that_lead_to_an_unseen_key_are_allowed():
    guide = guide_of(in_any_order(PERSON, whitespace=""))

    def after(text):
        return bytes(sorted(allowed_ids(guide, feed(guide, guide.start(0), text)) & {*range(256)}))

    assert after(b'{"') == b"kn"
    assert after(b'{"na":1,"n') == b"\\a\xc3"
    assert after(b'{"na":1,"na') == b"m"
    assert after(b'{"name":"","na":1,"n') == b"\\\xc3"
    assert after(b'{"name":""') == b","
    assert after(b'{"kid":{"na":0,"name":""},"name":"","na') == b'"'
    assert after('{"kid":{"na":0,"name":""},"née":[],"na":0,"name":""'.encode()) == b"}"
    assert after('{"née":[10,1'.encode()) == b",.]"
    assert after('{"née":[1,1'.encode()) == b"0"


def test_a_budget_counts_the_required_keys_that_are_missing():
    guide = guide_of(in_any_order(PERSON))
    pieces = ['{"', "n", "a", '":', "1", ",", '"', "name", '":', '"', '"}']
    tokens = [*(vocabulary().tokens.index(piece.encode()) for piece in pieces), STOP]
    assert guide.least_budget(0) <= len(tokens) + 1
    assert feed(guide, guide.start(0, max_tokens=len(tokens) + 1), tokens).status == Status.FINISHED


def test_an_escape_may_rule_out_the_nearest_branch_of_a_union():
    branches = [
        {"type": "object", "properties": dict.fromkeys(names, INTEGER), "required": required}
        for names, required in [([*"abcdefè", "日本"], ["a", "è"]), (["日本"], ["日本"])]
    ]
    guide = guide_of(in_any_order({"anyOf": branches}))
    tokens = [*rb'{"\u00e8":1,"a":1}', STOP]
    assert feed(guide, guide.start(0, max_tokens=len(tokens)), tokens).status == Status.FINISHED


def test_the_reference_agrees(rng):
    guide = guide_of(
        in_any_order(PERSON),
        in_any_order(PERSON, extra_properties=True),
        in_any_order(WIDE),
        in_any_order(TAGS | {"minItems": 3}),
        in_any_order({"type": "array", "items": {"const": 1}, "minItems": 300}),
    )
    slots = np.arange(18) % 6
    start = guide.start(slots, max_tokens=guide.least_budget(slots) + 2 * np.arange(18))
    for _, (state, masks, tokens) in zip(range(16), random_steps(guide, start, rng), strict=False):
        np.testing.assert_array_equal(unpack(reference_bitmask(guide, state)), masks)
        after = advance(guide, state, tokens)
        jax.tree.map(assert_same, reference_advance(guide, state, tokens), after)
        assert not (after.status == Status.REJECTED).any()


@pytest.mark.parametrize(
    ("key_order", "text", "cheaper", "dearer"),
    [
        ("any", b'{"', "n", "x"),
        ("any", b'{"nam', "e", "x"),
        ("any", b'{"name":"","na":1,"ki', "x", "d"),
        ("declared", b'{"name":"","na":1,"ki', "x", "d"),
    ],
)
def test_a_mask_in_a_key_has_the_tokens_that_the_budget_takes(key_order, text, cheaper, dearer):
    # `advance` walks its token, where a mask judges most of them as part of an undeclared key.
    properties = {"name": {"type": "string"}, "na": INTEGER, "kid": {"$ref": "#"}}
    schema = PERSON | {"properties": properties}
    guide = guide_of(Grammar.from_json_schema(schema, key_order=key_order, extra_properties=True))
    size, budgets = vocabulary().size, len(text) + np.arange(1, 25)
    state = guide.start(np.zeros_like(budgets), max_tokens=budgets)
    state = feed(guide, state, [np.full_like(budgets, byte) for byte in text])
    state = jax.device_get(state)
    each = state[np.arange(len(budgets))[:, None].repeat(size, axis=1)]
    after = advance(guide, each, np.tile(np.arange(size), (len(budgets), 1)))
    rows = np.flatnonzero(state.status == Status.RUNNING)
    taken = np.asarray(after.status)[rows] == Status.RUNNING
    assert (taken[:, ord(cheaper)] & ~taken[:, ord(dearer)]).any()
    np.testing.assert_array_equal(allowed(guide, state)[rows, :size], taken)
    # A GPU has another kernel for a single row.
    np.testing.assert_array_equal([allowed(guide, state[row])[:size] for row in rows], taken)


def test_a_row_with_a_minimum_finishes_on_its_least_budget(rng):
    schemas = [
        {"type": "string", "minLength": 300},
        {"type": "array", "items": {"type": "string", "maxLength": 2}, "minItems": 260},
    ]
    guide = guide_of(*map(Grammar.from_json_schema, schemas))
    assert guide.least_budget([0, 1]).tolist() == [303, 782]
    texts = generate(guide, vocabulary(), [0, 1], np.array([303, 782]), rng)
    assert all(len(json.loads(text)) >= n for text, n in zip(texts, (300, 260), strict=True))


def test_a_row_that_nests_too_deep_can_still_write_its_required_keys(rng):
    guide = guide_of(in_any_order(PERSON))
    state, text = guide.start([0], max_tokens=900), b""
    for byte in b'{"kid":' * 40:
        if not allowed(guide, state)[0, byte]:
            break
        state, text = advance(guide, state, [byte]), text + bytes([byte])
    assert 19 <= text.count(b"{") <= 21
    for _, _, (token,) in random_steps(guide, state, rng):
        text += vocabulary().tokens[token] if token != STOP else b""
    assert in_any_order(PERSON).matches(text)


def test_tight_budgets_complete_random_schemas(rng):
    from support.fuzz import key_orders
    from support.oracles.json_schema import Judge

    vocab, generated = vocabulary(2500), 0
    guide = Guide(vocab, [None], capacity=4 << 20)
    for seed in range(6):
        case = key_orders.draw(random.Random(seed), large=False)
        if grammar := key_orders.compiled(**case)[0]:
            guide = guide.replace(0, grammar)
            budgets = int(guide.least_budget(0)) + 2 * np.arange(16)
            assert all(map(Judge(case["schema"]), generate(guide, vocab, [0] * 16, budgets, rng)))
            generated += 1
    assert generated >= 4
