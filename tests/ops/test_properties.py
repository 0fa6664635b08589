"""Every op against its reference, for drawn shapes, dtypes, keywords and transformations."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxkern as jk
from jaxkern._core.switch import reference_of
from support.cases import make_guide
from support.helpers import FLOAT_DTYPES, LOGIT_DTYPES, f64, normal, pack_bits, run

quick = settings(max_examples=8)
batches = st.lists(st.sampled_from([3, 1, 2, 5, 3, 2, 7, 0]), max_size=3).map(tuple)
lengths = st.sampled_from([33, 1, 2, 8, 24, 127, 256, 1030])
floats = st.sampled_from(FLOAT_DTYPES)
scales = st.sampled_from([1.0, 0.5, -2.0])
generators = st.integers(0, 2**16).map(np.random.default_rng)


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def with_derivative(function, mode):
    """`function`'s results, and their derivative in its float arguments."""

    def both(*args):
        moving = {i: a for i, a in enumerate(args) if a is not None and is_float(a)}

        def of_floats(moving):
            results = function(*(moving.get(i, a) for i, a in enumerate(args)))
            return [a for a in jax.tree.leaves(results) if is_float(a)]

        def direction(a):
            return jnp.cos(jnp.arange(a.size, dtype="float32")).reshape(a.shape).astype(a.dtype)

        if mode == "jvp":
            return function(*args), jax.jvp(of_floats, [moving], [jax.tree.map(direction, moving)])
        inner = jax.checkpoint(of_floats) if mode == "checkpoint" else of_floats
        results, pull_back = jax.vjp(inner, moving)
        return function(*args), pull_back(jax.tree.map(direction, results))

    return both


def check(data, kernel, op, reference, *args, **keywords):
    """Draws a derivative and a way to map it. Results are within a few of the coarsest rounding."""
    functions = [partial(function, **keywords) for function in (op, reference)]
    is_empty = any(a.size == 0 for a in jax.tree.leaves(args))
    if mode := data.draw(st.sampled_from(["vjp", None, "jvp", "checkpoint"]), label="derivative"):
        functions = [with_derivative(function, mode) for function in functions]

    mapping = data.draw(st.sampled_from([None, "vmap", "scan"]), label="mapping")
    present = [i for i, a in enumerate(args) if a is not None]
    if mapping:
        mapped = data.draw(st.sets(st.sampled_from(present), min_size=1), label="mapped")
        stacks = {i: np.stack([args[i], np.flip(args[i])]) for i in mapped}

        def over_stacks(function, stacks, *args):
            def one(entries):
                return function(*(entries.get(i, a) for i, a in enumerate(args)))

            return jax.vmap(one)(stacks) if mapping == "vmap" else jax.lax.map(one, stacks)

        functions, args = [partial(over_stacks, f) for f in functions], (stacks, *args)

    with jax.enable_x64(True):
        both = run("" if is_empty else kernel, lambda *a: [f(*a) for f in functions], *args)
    dtypes = ["float32", *(a.dtype for a in jax.tree.leaves((args, both)) if is_float(a))]
    rounding = max(1e-5, *(float(jnp.finfo(dtype).eps) for dtype in dtypes))
    for actual, expected in zip(*map(jax.tree.leaves, both), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        exact = f64(expected)
        slack = 4 * rounding * np.abs(exact[np.isfinite(exact)]).max(initial=1)
        np.testing.assert_allclose(f64(actual), exact, rtol=0, atol=slack * is_float(expected))


def check_op(data, kernel, name, *args, call=None, **keywords):
    """`call(op, *args)` is for an op that takes arrays as keywords."""
    ops = [getattr(module, name) for module in (jk, jk.reference)]
    check(data, kernel, *(partial(call, op) if call else op for op in ops), *args, **keywords)


@quick
@given(st.data(), generators, batches, lengths, floats, floats, scales, scales)
def test_residual_add(data, rng, batch, width, x_dtype, residual_dtype, x_scale, residual_scale):
    args = [normal(rng, (*batch, width), dtype) for dtype in (x_dtype, residual_dtype)]
    keywords = {"x_scale": x_scale, "residual_scale": residual_scale}
    check_op(data, "residual_add", "residual_add", *args, **keywords)


@settings(max_examples=16)
@given(st.data(), generators, batches, lengths, st.sampled_from([(), (), (3,), (2, 8)]))
def test_norms(data, rng, batch, width, inner):
    def maybe(shape):
        dtype = data.draw(floats | st.none())
        return dtype and normal(rng, shape, dtype)

    name = data.draw(st.sampled_from(["add_layer_norm", "add_rms_norm", "layer_norm", "rms_norm"]))
    shape = (*batch, width, *inner)
    others = [axis for axis, length in enumerate(shape) if length]
    axes = {len(batch), *data.draw(st.lists(st.sampled_from(others), max_size=1))}
    weight, bias = (maybe([shape[axis] for axis in sorted(axes)]) for _ in range(2))
    optional = {"out_scale": scales, "round_before_weight": st.booleans(), "out_dtype": floats}
    if weight is not None:
        optional["weight_offset"] = scales
    summands = [normal(rng, shape, data.draw(floats), mean=0.5)]
    if name.startswith("add"):
        summands.append(maybe(shape))
        optional |= {"x_scale": scales, "residual_scale": scales, "return_sum": st.booleans()}
    keywords = data.draw(st.fixed_dictionaries({}, optional=optional))
    # A large eps keeps the gradient of a short vector well conditioned.
    check_op(data, "norm", name, *summands, weight, bias, axis=tuple(axes), eps=0.1, **keywords)


def draw_splice_arguments(data, rng, batch):
    tokens, rows, width = data.draw(st.tuples(st.integers(1, 40), st.integers(0, 40), lengths))
    hidden = normal(rng, (*batch, tokens, width), data.draw(floats))
    embeddings_batch, index_batch = (data.draw(st.sampled_from([batch, ()])) for _ in range(2))
    embeddings = normal(rng, (*embeddings_batch, rows, width), data.draw(floats))
    return hidden, embeddings, np.asarray(rng.integers(-3, tokens, index_batch, "int32"))


@quick
@given(st.data(), generators, batches)
def test_splice(data, rng, batch):
    check_op(data, "splice", "splice", *draw_splice_arguments(data, rng, batch))


@quick
@given(st.data(), generators, batches, st.sampled_from([0.3, 0, 1]))
def test_merge_embeddings(data, rng, batch, density):
    def call(op, hidden, embeddings, offset, mask):
        return op(hidden, embeddings, mask, offset=offset)

    args = draw_splice_arguments(data, rng, batch)
    mask = rng.random(args[0].shape[:-1]) < density
    check_op(data, "merge_embeddings", "merge_embeddings", *args, mask, call=call)


def draw_logits_and_bitmask(data, rng, batch):
    size, spare = data.draw(lengths), data.draw(st.sampled_from([0, 40, -20]))
    logits = normal(rng, (*batch, size), data.draw(st.sampled_from(LOGIT_DTYPES)))
    return logits, pack_bits(rng.random((*batch, max(size + spare, 1))) < 0.7)


@quick
@given(st.data(), generators, batches)
def test_apply_token_bitmask(data, rng, batch):
    args = draw_logits_and_bitmask(data, rng, batch)
    check_op(data, "apply_token_bitmask", "apply_token_bitmask", *args)


SETTINGS = {
    "temperature": np.float32([0, 0.7, 1, 2]),
    "top_k": np.int32([0, 1, 5, 2**30]),
    "top_p": np.float32([0, 0.37, 0.91, 1]),
    "min_p": np.float32([0, 0.06, 1]),
}


@quick
@given(st.data(), generators, batches, st.sampled_from(["sample", "log_probs"]))
def test_sampling(data, rng, batch, name):
    logits, bitmask = draw_logits_and_bitmask(data, rng, batch)
    shapes = st.sampled_from([batch, ()])
    names = sorted(data.draw(st.sets(st.sampled_from([*SETTINGS, "bitmask"]))))
    values = [
        bitmask if n == "bitmask" else np.asarray(rng.choice(SETTINGS[n], data.draw(shapes)))
        for n in names
    ]

    def call(op, logits, *values):
        keywords = dict(zip(names, values, strict=False))
        if name == "log_probs":
            return op(logits, **keywords)
        return op(values[-1], logits, return_logprob=True, **keywords)

    if name == "sample":
        values.append(rng.integers(0, 2**32, (*data.draw(shapes), 2), "uint32"))
    check_op(data, "sample", name, logits, *values, call=call)


GUIDE = make_guide()
GUIDE_INPUTS = (3, 8, 6)  # how many slots, budgets and tokens are drawn from


def guided_step(slots, budgets, choices):
    tokens = jnp.int32([*b"ay1{", -1, 255])[choices]
    state = GUIDE.advance(GUIDE.start(slots, max_tokens=budgets), tokens)
    return state, GUIDE.bitmask(state)


@cache
def every_guided_step():
    """The guide's reference takes seconds to compile, so it answers for all inputs at once."""
    with jax.enable_x64(True):
        return jax.jit(reference_of(guided_step))(*np.indices(GUIDE_INPUTS, "int32"))


@quick
@given(st.data(), generators, batches)
def test_guide(data, rng, batch):
    answers = every_guided_step()
    args = [np.asarray(rng.integers(0, count, batch, "int32")) for count in GUIDE_INPUTS]

    def look_up(*indices):
        return jax.tree.map(lambda answer: answer[indices], answers)

    check(data, "guide_advance guide_bitmask", guided_step, look_up, *args)
