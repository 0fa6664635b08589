"""The Guide's contract, on grammars small enough to list."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import Grammar, Guide, Status
from support.guide import (
    EMPTY,
    OTHER_SPECIAL,
    SPECIAL,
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
from support.helpers import assert_same, huge, jit_calling, kernels_in, run
from support.meshes import collectives_in

CHOICES = ["yes", "yes please", "no", "", "é", "日本語", "😀 😀", "ab" * 12, "x" * 150]
VOCAB = vocabulary(size=400)
(SYMBOL,) = jax.export.symbolic_shape("n")


@pytest.fixture(scope="module")
def guide():
    return Guide(VOCAB, [Grammar.from_choices(CHOICES), Grammar.from_choices(["no"]), None])


def fewest_tokens(vocab):
    pieces = set(vocab.tokens)

    @functools.cache
    def cost(text):
        ends = [end for end in range(1, len(text) + 1) if text[:end] in pieces]
        return min((1 + cost(text[end:]) for end in ends), default=0)

    return cost


def expected_ids(vocab, choices, text, tokens_left, cost):
    """The tokens after `text` that lead to a choice, if its rest takes `cost(rest)` tokens."""
    rests = [c.encode()[len(text) :] for c in choices if c.encode().startswith(text)]
    return {
        token
        for token, piece in enumerate(vocab.tokens)
        if piece
        and token != STOP
        and any(
            rest.startswith(piece) and cost(rest[len(piece) :]) + 2 <= tokens_left for rest in rests
        )
    } | ({STOP} if b"" in rests else set())


@pytest.mark.parametrize("vocab", [VOCAB, vocabulary(17_000)], ids=["small", "large"])
def test_masks_are_the_tokens_that_lead_to_a_choice(vocab, rng):
    guide = Guide(vocab, [Grammar.from_choices(CHOICES)])
    budgets = np.array([1, 2, 3, 4, 5, 8, 12, 30, 200, 200, 200, 200])
    texts, cost = [b""] * len(budgets), fewest_tokens(vocab)
    start = guide.start(np.zeros(len(budgets), int), max_tokens=budgets)
    for step, (state, masks, tokens) in enumerate(random_steps(guide, start, rng)):
        for row in np.flatnonzero(~np.asarray(state.done)):
            wanted = expected_ids(vocab, CHOICES, texts[row], budgets[row] - step, cost)
            assert set(np.flatnonzero(masks[row])) == wanted
            texts[row] += b"" if tokens[row] == STOP else vocab.tokens[tokens[row]]
    assert {text.decode() for text in texts} <= set(CHOICES)
    assert len(set(texts)) > 3


def test_reference_agrees_with_the_kernels(guide, rng):
    start = guide.start(np.array([0, 0, 0, 0, 1, 2, 2, 7]), max_tokens=np.arange(20, 4, -2))
    assert not kernels_in(reference_bitmask.lower(guide, start).compile())
    for state, masks, tokens in random_steps(guide, start, rng):
        np.testing.assert_array_equal(unpack(reference_bitmask(guide, state)), masks)
        for tried in (tokens, rng.integers(-2, 420, len(tokens), np.int32)):
            by_reference, by_kernel = (
                reference_advance(guide, state, tried),
                advance(guide, state, tried),
            )
            jax.tree.map(assert_same, by_reference, by_kernel)


def test_walk_gives_the_masks_under_which_tokens_were_drawn(guide, rng):
    start = guide.start(np.array([[0, 0, 0], [0, 1, 2]]), max_tokens=9)
    _, masks, tokens = zip(*random_steps(guide, start, rng), strict=True)
    states = run("guide_advance", Guide.walk, guide, start, np.stack(tokens, -1))
    np.testing.assert_array_equal(allowed(guide, states)[..., :-1, :], np.stack(masks, -2))
    assert (np.asarray(states.status)[..., -1] == Status.FINISHED).all()


def test_walk_rejects_from_the_first_wrong_token_on(guide):
    states = guide.walk(guide.start(1), list(b"nxo"))
    assert states.status.tolist() == [Status.RUNNING] * 2 + [Status.REJECTED] * 2
    assert guide.walk(guide.start(1), np.zeros(0, int)).status.tolist() == [Status.RUNNING]
    with pytest.raises(ValueError, match=r"Guide.walk: tokens must have the state's rows \(2,\)"):
        guide.walk(guide.start([0, 1]), [1, 2])


@pytest.mark.parametrize("prefix", [b"", b"yes", b"\xe6"])
def test_advance_takes_just_the_allowed_tokens(guide, prefix):
    state = feed(guide, guide.start(0), prefix)
    tokens = np.array([*range(416), -1, -(2**31), 2**31 - 1])
    rows = jax.tree.map(lambda leaf: jnp.stack([leaf] * len(tokens)), state)
    status = np.asarray(advance(guide, rows, tokens).status)
    assert set(tokens[status != Status.REJECTED]) == allowed_ids(guide, state)
    is_complete = prefix.decode(errors="replace") in CHOICES
    assert set(tokens[status == Status.FINISHED]) == ({STOP} if is_complete else set())


def test_many_rows_over_a_wide_vocabulary(rng):
    late = 75_000
    vocab = jk.Vocabulary([*VOCAB.tokens, *[None] * late, b"no"], stop_tokens=STOP)
    guide = Guide(
        vocab, [Grammar.from_choices(["no"]) | Grammar.token(late), Grammar.token(SPECIAL)]
    )
    slots = rng.integers(0, 2, 600)
    wanted = [{ord("n"), late, vocab.size - 1}, {SPECIAL}]
    for slot, mask in zip(slots, allowed(guide, guide.start(slots)), strict=True):
        assert set(np.flatnonzero(mask)) == wanted[slot]


def test_a_64_bit_token_does_not_wrap_round(guide):
    state = guide.advance(guide.start([1]), np.array([2**32 + ord("n")]))
    assert state.status[0] == Status.REJECTED


def test_lists_of_huge_integers_saturate(guide):
    state = guide.start([1, 1, 2**32 + 1, 1], max_tokens=[2**70, 2**32, 9, 9 - 2**32])
    state = guide.advance(state, [ord("n"), 2**64 + ord("n"), ord("n"), ord("n")])
    assert state.status.tolist() == [Status.RUNNING, Status.REJECTED, Status.REJECTED, Status.STUCK]


def test_numpy_integers_are_whole_numbers():
    guide = Guide(VOCAB, [None, None], capacity=np.int16(32767))
    guide = guide.replace(np.uint8(1), Grammar.from_choices(["no"]))
    state = guide.start([np.uint64(1), 1], max_tokens=np.uint64(2**63))
    assert guide.capacity == 32768
    assert guide.advance(state, [np.uint8(ord("n")), -1]).done.tolist() == [False, True]


def test_the_rows_may_be_symbolic_and_the_vocabulary_may_not(guide):
    def step(guide, slots):
        state = guide.advance(guide.start(slots, max_tokens=SYMBOL), ord("n"))
        return guide.bitmask(guide.reset(state, slots == 0, slots))

    checks = [
        jax.export.DisabledSafetyCheck.custom_call(f"jaxkern_guide_{name}")
        for name in ("bitmask", "advance")
    ]
    export = jax.export.export(jax.jit(step), disabled_checks=checks)
    slots = jax.ShapeDtypeStruct((SYMBOL,), np.int32)
    masks = run("guide_bitmask guide_advance", export(guide, slots).call, guide, np.ones(3, "i4"))
    assert [np.flatnonzero(row).tolist() for row in unpack(masks)] == [[ord("o")]] * 3

    symbolic = jax.tree.map(lambda x: jax.ShapeDtypeStruct((SYMBOL, *x.shape[1:]), x.dtype), guide)
    with pytest.raises(ValueError, match=r"Guide\.advance: the guide must have static shapes"):
        export(symbolic, slots)
    with pytest.raises(ValueError, match=r"Guide\.replace: the guide must have static shapes"):
        jax.eval_shape(lambda guide: guide.replace(0, None), symbolic)


def test_done_rows_stay_and_allow_only_stop_tokens(guide):
    finished = feed(guide, guide.start(1), [*b"no", STOP])
    rejected = feed(guide, guide.start(1), [*b"n", STOP])
    stuck = guide.start(1, max_tokens=2)
    for state, status in [
        (finished, Status.FINISHED),
        (rejected, Status.REJECTED),
        (stuck, Status.STUCK),
        (guide.start(3), Status.REJECTED),
        (guide.start(-1), Status.REJECTED),
    ]:
        assert state.status == status
        assert state.done
        assert allowed_ids(guide, state) == {STOP}
        jax.tree.map(assert_same, feed(guide, state, [ord("o"), STOP, -1]), state)


def test_an_unconstrained_row_masks_only_padding_until_its_last_token(guide):
    state = guide.start(2, max_tokens=3)
    assert allowed_ids(guide, state) == set(range(len(VOCAB.tokens)))
    assert feed(guide, state, [STOP]).status == Status.FINISHED
    assert feed(guide, state, [399]).status == Status.REJECTED
    last = feed(guide, state, [SPECIAL, EMPTY])
    assert allowed_ids(guide, last) == {STOP}
    assert feed(guide, last, b"a").status == Status.REJECTED
    assert guide.start(2, max_tokens=0).status == Status.STUCK


def test_a_stop_token_is_never_text():
    guide = Guide(VOCAB, [Grammar.from_choices(["<stop>"])])
    assert allowed_ids(guide, guide.start(0)) == {ord("<")}


def test_special_tokens_are_allowed_where_named():
    grammar = Grammar.text_until(SPECIAL) + Grammar.token(OTHER_SPECIAL) | Grammar.token(EMPTY)
    guide = Guide(VOCAB, [grammar])
    state = feed(guide, guide.start(0), b"hm")
    assert allowed_ids(guide, state) & {STOP, SPECIAL, OTHER_SPECIAL, EMPTY} == {SPECIAL}
    assert_same(unpack(reference_bitmask(guide, state)), allowed(guide, state))
    assert allowed_ids(guide, feed(guide, state, b"\xc3")) & {SPECIAL, 0xA9} == {0xA9}
    assert allowed_ids(guide, feed(guide, state, [SPECIAL])) == {OTHER_SPECIAL}
    assert feed(guide, state, [SPECIAL, OTHER_SPECIAL, STOP]).status == Status.FINISHED
    assert allowed_ids(guide, feed(guide, guide.start(0, max_tokens=4), b"h")) == {SPECIAL}


@pytest.mark.parametrize(
    ("token", "message"), [(STOP, "stop token"), (97, "by its text"), (399, "has only")]
)
def test_a_named_token_must_be_special(token, message):
    with pytest.raises(jk.GrammarError, match=rf"grammars\[1\] names token {token}.*{message}"):
        Guide(VOCAB, [None, Grammar.token(token)])


def test_a_vocabulary_without_single_bytes_leads_into_no_dead_end(rng):
    tokens = [b"yes", b"ye", b"y", b"no", b" please", b" ", "é".encode(), b"\xc3", None]
    vocab = jk.Vocabulary(tokens, stop_tokens=8)
    guide = Guide(vocab, [Grammar.from_choices(["yes", "yes please", "é", "never"])])
    assert allowed_ids(guide, guide.start(0)) == {0, 6}
    assert allowed_ids(guide, feed(guide, guide.start(0), [0])) == {4, 8}
    texts = generate(guide, vocab, [0] * 32, 3, rng)
    assert set(texts) == {b"yes", b"yes please", "é".encode()}
    with pytest.raises(jk.GrammarError, match=r"cannot spell.*b'ae"):
        Guide(vocab, [Grammar.from_choices(["ae"])])


def test_where_and_reset_touch_only_the_chosen_rows(guide):
    chosen = np.array([True, False])
    start = guide.start([1, 1])
    step = lambda guide, state: guide.advance(state, np.array([ord("n"), -1]), where=chosen)  # noqa: E731
    state = run("guide_advance", step, guide, start)
    assert [set(np.flatnonzero(row)) for row in allowed(guide, state)] == [{ord("o")}, {ord("n")}]
    state = jax.jit(Guide.reset)(guide, state, ~chosen, np.array([0, 2]), max_tokens=1)
    assert [set(np.flatnonzero(row)) for row in allowed(guide, state)] == [{ord("o")}, {STOP}]
    assert not state.done.any()


def test_replace_needs_no_recompile_and_rejects_rows_left_on_the_slot(guide):
    state = guide.start([0, 1])
    compiled = jit_calling("guide_advance", Guide.advance, guide, state, np.zeros(2, np.int32))
    swapped = guide.replace(1, Grammar.from_choices(["nope"]))
    assert set(np.flatnonzero(allowed(swapped, state)[1])) == {STOP}
    tokens = np.array([ord("n")] * 2, np.int32)
    assert compiled(swapped, state, tokens).status.tolist() == [Status.RUNNING, Status.REJECTED]
    assert not compiled(guide, state, tokens).done.any()
    assert feed(swapped, swapped.start(1), [*b"nope", STOP]).status == Status.FINISHED
    opened = swapped.replace(1, None)
    assert len(allowed_ids(opened, opened.start(1))) == len(VOCAB.tokens)


def test_too_small_a_capacity_says_what_is_needed():
    grammar = Grammar.from_choices(CHOICES)
    with pytest.raises(jk.GrammarError, match=r"capacity=\d+") as error:
        Guide(VOCAB, [None], capacity=64).replace(0, grammar)
    needed = int(str(error.value).split("capacity=")[1].split()[0])
    guide = Guide(VOCAB, [None], capacity=needed).replace(0, grammar)
    assert needed <= guide.capacity < needed + 32
    assert feed(guide, guide.start(0), [*"日本語".encode(), STOP]).status == Status.FINISHED


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_any_row_axes(guide, shape):
    state = guide.advance(guide.start(np.ones(shape, int)), np.full(shape, ord("n")))
    assert all(leaf.shape[: len(shape)] == shape for leaf in jax.tree.leaves(state))
    masked = guide.mask(jnp.zeros((*shape, 410), jnp.bfloat16), state)
    expected = np.where(np.arange(410) == ord("o"), 0, -np.inf).astype(jnp.bfloat16)
    assert_same(masked, np.broadcast_to(expected, masked.shape))


def test_vmap_over_rows_and_over_guides(guide):
    state = guide.start(np.array([[0, 1, 2], [1, 1, 0]]))
    by_rows = run("guide_bitmask", lambda g, s: jax.vmap(g.bitmask, 1, 1)(s), guide, state)
    assert_same(by_rows, guide.bitmask(state))
    guides = [Guide(VOCAB, [Grammar.from_choices([text])], capacity=4096) for text in "ab"]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *guides)
    masks = run("guide_bitmask", jax.vmap(lambda g: g.bitmask(g.start([0, 0]))), stacked)
    assert np.argmax(unpack(masks), axis=-1).tolist() == [[97, 97], [98, 98]]
    step = jax.vmap(lambda g: g.advance(g.start([0, 0]), jnp.array([97, 98])).done)
    assert run("guide_advance", step, stacked).tolist() == [[False, True], [True, False]]


def test_a_whole_generation_is_one_compiled_loop(guide, rng):
    def decode(guide, logits):
        def step(state, logits):
            tokens = jnp.argmax(guide.mask(logits, state), axis=-1)
            return guide.advance(state, tokens), tokens

        return jax.lax.scan(step, guide.start(jnp.zeros(16, int), max_tokens=12), logits)

    logits = rng.standard_normal((12, 16, 400), np.float32)
    state, tokens = run("guide_bitmask guide_advance apply_token_bitmask", decode, guide, logits)
    assert (state.status == Status.FINISHED).all()
    assert {VOCAB.decode(row) for row in tokens.T} <= set(CHOICES)


def test_sharded_rows_are_not_gathered(guide):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")

    def step(guide, slots):
        state = guide.advance(guide.start(slots), slots + ord("m"))
        return guide.bitmask(guide.reset(state, slots == 0, slots))

    slots = np.array([0, 1, 2, 1])
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("rows",), axis_types=(kind,), devices=jax.devices()[:2])
        sharded = jax.device_put(slots, jax.NamedSharding(mesh, jax.P("rows")))
        with jax.set_mesh(mesh):
            compiled = jit_calling("guide_bitmask guide_advance", step, guide, sharded)
            result = compiled(guide, sharded)
        assert not collectives_in(compiled)
        assert result.sharding.shard_shape(result.shape)[0] == 2
        assert_same(result, step(guide, slots))


def test_reprs(guide):
    state = guide.start([1, 1, 3], max_tokens=[9, 2, 9])
    assert repr(state) == "<GuideState: status=[RUNNING, STUCK, REJECTED]>"
    assert repr(guide.start(0)) == "<GuideState: status=RUNNING>"
    assert repr(guide) == f"<Guide: slots=3, capacity=2097152, vocabulary={VOCAB}>"
    assert repr(jax.tree.map(lambda _: 0, (guide, state))) == (
        f"(<Guide: vocabulary={VOCAB}>, <GuideState: 0>)"
    )
    traced = []
    jax.eval_shape(lambda *trees: traced.extend(map(repr, trees)), guide, state)
    assert traced[0] == repr(guide) and "int32[3," in traced[1]


def test_x64_changes_nothing(guide, x64):
    state = guide.advance(guide.start(jnp.array([1]), max_tokens=2**40), jnp.array([ord("n")]))
    assert_same(reference_bitmask(guide, state), guide.bitmask(state))
    tokens = jnp.array([ord("o")])
    jax.tree.map(assert_same, reference_advance(guide, state, tokens), guide.advance(state, tokens))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: Guide("tokenizer", [None]), TypeError, "must be a Vocabulary"),
        (lambda g: Guide(VOCAB, Grammar.token(SPECIAL)), TypeError, "must be a list"),
        (lambda g: Guide(VOCAB, []), ValueError, "at least one"),
        (lambda g: Guide(VOCAB, ["a+"]), TypeError, r"grammars\[0\] must be a Grammar"),
        (lambda g: Guide(VOCAB, [None], capacity=0), ValueError, "capacity"),
        (lambda g: g.replace(3, None), ValueError, "slot must be from 0 to 2"),
        (lambda g: jax.jit(lambda slot: g.replace(slot, None))(0), TypeError, "static int"),
        (lambda g: g.replace(True, None), TypeError, "slot must be a static int"),
        (lambda g: g.replace(np.array(1.0), None), TypeError, "slot must be a static int"),
        (lambda g: Guide(VOCAB, [None], capacity=2**31), ValueError, "capacity .* 1073741824"),
        (lambda g: Guide(VOCAB, [None], capacity=SYMBOL), TypeError, "capacity must be a static"),
        (lambda g: g.start([0.5]), TypeError, "slots"),
        (lambda g: g.start([0, True]), TypeError, "slots"),
        (lambda g: g.start(0, max_tokens=True), TypeError, "max_tokens"),
        (lambda g: g.advance(g.start([0, 0]), b"no"), TypeError, "tokens"),
        (lambda g: g.advance(g.start([0, 0]), bytearray(b"no")), TypeError, "tokens"),
        (lambda g: g.advance(g.start([0, 0]), [[1], 2]), TypeError, "tokens"),
        (lambda g: g.start([0, 0], max_tokens=[1, 2, 3]), ValueError, "max_tokens"),
        (lambda g: g.bitmask(np.zeros(3)), TypeError, "state must come from"),
        (lambda g: g.bitmask(jax.tree.map(lambda x: x[:4], g.start(0))), ValueError, "row axes"),
        (lambda g: g.mask(np.zeros((2, 5, 400), "f4"), g.start([0, 0])), ValueError, "logits"),
        (lambda g: g.advance(g.start([0, 0]), [[1], [2]]), ValueError, "tokens"),
        (lambda g: g.advance(g.start([0]), [1], where=[1]), TypeError, "where"),
    ],
)
def test_bad_arguments(guide, call, error, message):
    with pytest.raises(error, match=message):
        call(guide)


@huge
def test_masks_past_two_to_the_31_words():
    guide = Guide(vocabulary(size=2**17), [Grammar.from_choices(CHOICES), None])

    def last_masks(guide, slots):
        state = guide.start(slots)
        return guide.bitmask(guide.advance(state, jnp.full(len(slots), ord("y"))))[-2:]

    masks = run("guide_bitmask guide_advance", last_masks, guide, np.arange(2**19 + 2) % 2)
    assert_same(masks, run("guide_bitmask", last_masks, guide, np.arange(2)))
