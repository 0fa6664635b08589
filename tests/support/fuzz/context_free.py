"""Compares a compiled grammar with an oracle: what the GBNF and Lark fuzzers share."""

import functools
import itertools
import unittest.mock
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from jaxkern.grammar import _limits, _lowering

from ..time_limit import compiled
from .texts import random_texts

LETTERS = "ab()[] ,é"
# Each row of a generation has this many tokens more than the fewest that it could start with.
SPARE_TOKENS = np.array([0, 1, 3, 6, 12, 24])
MAX_TOKENS = 256


def draw_options(rng, text, large):
    """Most cases get few compiler steps, or those that use them all would take most of the time."""
    has_all_steps = large and (len(text) > 1000 or rng.random() < 0.05)
    steps = _limits.MAX_STEPS if has_all_steps else 150_000
    options = {"text": text, "steps": steps, "max_depth": rng.choice([None, 1, 2, 3])}
    return options | {"whole_words": large and len(text) < 1000 and rng.random() < 0.2}


def _with_whole_words(rules, max_depth):
    """In place of `_lowering._best`, which does this only for grammars too large to fuzz."""
    return _lowering._with_whole_words(rules, max_depth or 1)


def compiled_with_warnings(build, text, steps, max_depth, whole_words):
    """The grammar or None, the refusal's message or None, and the warnings' messages."""
    messages = []

    def recorded(text):
        with warnings.catch_warnings(record=True, action="always") as caught:
            grammar = build(text, max_depth=max_depth)
        messages.extend(str(warning.message) for warning in caught)
        return grammar

    best = _with_whole_words if whole_words else _lowering._best
    with (
        unittest.mock.patch.object(_limits, "MAX_STEPS", steps),
        unittest.mock.patch.object(_lowering, "_best", best),
    ):
        return *compiled(recorded, text), messages


def edited(rng, text, letters=LETTERS):
    """The text with a character added, dropped or changed."""
    at = rng.randint(0, len(text))
    return text[:at] + rng.choice(["", rng.choice(letters + text)]) + text[at + rng.randint(0, 1) :]


@functools.cache
def _guide():
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += ["".join(pair).encode() for pair in itertools.product(LETTERS, repeat=2)]
    pieces += [b"(((", b")))", b"a)b", b"])(", b"a\xc3", b"\xa9)", b"abab"]
    vocab = jk.Vocabulary([*pieces, None], stop_tokens=[len(pieces)])
    return jk.Guide(vocab, [None]), vocab


@functools.partial(jax.jit, static_argnames="size")
def _generate(guide, key, size):
    too_few = guide.start(jnp.zeros(MAX_TOKENS, int), max_tokens=jnp.arange(MAX_TOKENS)).done
    budgets = too_few.sum() + SPARE_TOKENS

    def step(carry):
        index, state, tokens = carry
        logits = jnp.zeros((len(budgets), size))
        token = jk.sample(jax.random.fold_in(key, index), logits, bitmask=guide.bitmask(state))
        written = tokens.at[:, index].set(jnp.where(state.done, -1, token))
        return index + 1, guide.advance(state, token), written

    start = guide.start(jnp.zeros_like(budgets), max_tokens=budgets)
    carry = (0, start, jnp.full((len(budgets), MAX_TOKENS), -1))
    running = lambda carry: (carry[0] < MAX_TOKENS) & ~carry[1].done.all()  # noqa: E731
    return budgets, *jax.lax.while_loop(running, step, carry)[1:]


def generated(rng, guide, vocab):
    """Random texts of the guide's first slot, each checked to have finished within its budget."""
    key = jax.random.key(rng.getrandbits(31))
    budgets, state, rows = jax.device_get(_generate(guide, key, vocab.size))
    if budgets.max() > MAX_TOKENS:
        return []
    assert (state.status == jk.Status.FINISHED).all(), "a row did not finish"
    rows = [row[row >= 0] for row in rows]
    assert all(len(row) <= budget for row, budget in zip(rows, budgets, strict=True))
    return [b"".join(vocab.tokens[token] for token in row[:-1]).decode() for row in rows]


def texts_to_judge(rng, grammar, oracle):
    """Texts that the grammar wrote, and texts from the oracle and near both."""
    written = random_texts(rng, grammar, [0, 2, 4, 6, 9, 14])
    guide, vocab = _guide()
    if grammar and grammar._automaton.table.nbytes < 1 << 20:
        written += generated(rng, guide.replace(0, grammar), vocab)
    others = [oracle.propose(rng, choices) for choices in (0, 1, 2, 3, 4, 6, 8, 8, 12, 12, 20)]
    others += [edited(rng, text) for text in written + others]
    others += ["".join(rng.choices(LETTERS, k=length)) for length in (0, 1, 1, 2, 2, 3, 4)]
    return [{text for text in texts if len(text) < 60} for texts in (written, others)]


def verdict(grammar, refusal, warned, written, others, valid):
    """Fails for a wrong language, and otherwise returns the outcome, for the tally."""
    assert written <= valid, f"generated invalid texts: {sorted(written - valid, key=len)[:3]}"
    if refusal:
        assert "matches no text" in refusal, refusal
    found = {text for text in written | others if grammar and grammar.matches(text)}
    assert found <= valid, f"accepted invalid texts: {sorted(found - valid, key=len)[:3]}"
    assert written <= found, f"refused its own texts: {sorted(written - found, key=len)[:3]}"
    if warned:
        return "unrolled"
    assert found == valid, f"refused valid texts: {sorted(valid - found, key=len)[:3]}"
    return "agreed" if grammar else "empty"
