"""Vocabularies for the guide's tests, and ways to drive a guide through its kernels."""

import functools
import itertools
import random

import jax
import numpy as np

import jaxkern as jk
from jaxkern._core.switch import reference_of
from support.helpers import jit_calling

BYTES = [bytes([byte]) for byte in range(256)]
STOP, SPECIAL, OTHER_SPECIAL, EMPTY = 256, 257, 258, 259
_PIECES = [
    *['{"', '":', '",', '"}', '"]', "},", "],", "[[", "[[[[", "]]", "]]]", "}}", "{}", "[]"],
    *['""', '\\"', "\\\\", "\\n", "\\u", "\\u00", "d83d"],
    *['", "', '": "', '": {"', '"}, {"', '": ["', ' "', "  ", "\n\n", "</", "think", ">\n"],
    *["true", "false", "null", "10", "00", "-1", ".5", "e+", "name", " the", " please", "yes"],
    *["é", "éa", "日本", "😀", " 😀", "a" * 9, "ab" * 10, "x" * 140, "</think>", "</think>{"],
]


@functools.cache
def vocabulary(extra=0, size=None, without=b""):
    """Every byte but those in `without`, pieces that span JSON tokens, and `extra` more."""
    rng = random.Random(0)
    pieces = [piece.encode() for piece in _PIECES] + [b"\xf0\x9f", b"\x98\x80", b"\xa9a", b'\xa9"']
    letters = [*'abcdeknmy  0129",:{}[]\\-.é\n']
    pieces += ["".join(rng.choices(letters, k=rng.randint(2, 5))).encode() for _ in range(extra)]
    singles = [None if byte in without else byte for byte in BYTES]
    tokens = [*singles, b"<stop>", None, None, b"", *pieces]
    return jk.Vocabulary(tokens, stop_tokens=[STOP], size=size)


def unpack(bitmask):
    words = np.ascontiguousarray(bitmask)
    return np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little").astype(bool)


_compiled = {}


def _through_kernel(kernel, method, *args):
    key = (kernel, jax.tree.structure(args), *(leaf.shape for leaf in jax.tree.leaves(args)))
    if key not in _compiled:
        _compiled[key] = jit_calling(kernel, method, *args)
    return _compiled[key](*args)


def allowed(guide, state):
    """bool[..., 32 * words], from the kernel."""
    return unpack(_through_kernel("guide_bitmask", jk.Guide.bitmask, guide, state))


def allowed_ids(guide, state):
    return set(np.flatnonzero(allowed(guide, state)).tolist())


def advance(guide, state, tokens):
    tokens = np.asarray(tokens, np.int32)
    return _through_kernel("guide_advance", jk.Guide.advance, guide, state, tokens)


def feed(guide, state, tokens):
    """One row, after each of `tokens`. Bytes stand for the single-byte tokens."""
    return functools.reduce(functools.partial(advance, guide), tokens, state)


reference_bitmask = jax.jit(reference_of(jk.Guide.bitmask))
reference_advance = jax.jit(reference_of(jk.Guide.advance))


def random_steps(guide, state, rng):
    """Yields (state, its masks, tokens drawn from them) until every row is done."""
    for step in itertools.count():
        if np.all(np.asarray(state.status) != jk.Status.RUNNING):
            return
        assert step < 2000
        masks = allowed(guide, state)
        tokens = np.argmax(masks * (1 + rng.random(masks.shape)), axis=-1).astype(np.int32)
        yield state, masks, tokens
        state = advance(guide, state, tokens)


def generate(guide, vocab, slots, max_tokens, rng):
    """Random texts, one for each row, checked to have finished within the budget."""
    state = guide.start(np.asarray(slots), max_tokens=max_tokens)
    steps = list(random_steps(guide, state, rng))
    final = advance(guide, steps[-1][0], steps[-1][2])
    assert (np.asarray(final.status) == jk.Status.FINISHED).all()
    rows = np.stack([tokens for _, _, tokens in steps], axis=1)
    lengths = np.argmax(np.isin(rows, vocab.stop_tokens), axis=1)
    assert (lengths < np.asarray(max_tokens)).all()
    return [
        b"".join(vocab.tokens[token] or b"" for token in row[:length])
        for row, length in zip(rows, lengths, strict=True)
    ]
