"""What programs written against release 0.2.0 rely on: its signatures and its seeded tokens."""

import inspect
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
import jaxkern.equinox

# A later release may add keywords that have defaults. Nothing here may change.
SIGNATURES = """
Grammar.from_dfa(transitions, accepting, start=0)
Grammar.from_choices(choices)
Grammar.from_regex(pattern)
Grammar.from_json_schema(schema, *, whitespace=' ?', extra_properties=False, lenient=False)
Grammar.token(token_id)
Grammar.text_until(marker)
Grammar.matches(self, text)
Grammar.__add__(self, other)
Grammar.__or__(self, other)
Guide(vocabulary, grammars, *, capacity=None)
Guide.replace(self, slot, grammar)
Guide.start(self, slots, *, max_tokens=None)
Guide.bitmask(self, state)
Guide.mask(self, logits, state)
Guide.advance(self, state, tokens, *, where=True)
Guide.reset(self, state, where, slots, *, max_tokens=None)
Vocabulary(tokens, *, stop_tokens, size=None)
Vocabulary.from_tokenizer(tokenizer, *, size=None, stop_tokens=None)
Vocabulary.decode(self, tokens)
add_layer_norm(x, residual, weight=None, bias=None, *, x_scale=1.0, residual_scale=1.0,
    return_sum=True, axis=-1, eps=1e-05, weight_offset=0.0, out_scale=1.0,
    round_before_weight=False, out_dtype=None)
add_rms_norm(x, residual, weight=None, bias=None, *, x_scale=1.0, residual_scale=1.0,
    return_sum=True, axis=-1, eps=1e-06, weight_offset=0.0, out_scale=1.0,
    round_before_weight=False, out_dtype=None)
allclose(a, b, rtol=1e-05, atol=1e-08, equal_nan=False)
apply_token_bitmask(logits, bitmask)
assert_close(actual, expected, *, rtol=None, atol=None, equal_nan=False)
compare(a, b, rtol=1e-05, atol=1e-08, equal_nan=False)
layer_norm(x, weight=None, bias=None, *, axis=-1, eps=1e-05, weight_offset=0.0, out_scale=1.0,
    round_before_weight=False, out_dtype=None)
log_probs(logits, *, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, bitmask=None)
merge_embeddings(hidden, embeddings, mask, *, offset=0)
residual_add(x, residual, *, x_scale=1.0, residual_scale=1.0)
rms_norm(x, weight=None, bias=None, *, axis=-1, eps=1e-06, weight_offset=0.0, out_scale=1.0,
    round_before_weight=False, out_dtype=None)
sample(key, logits, *, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, bitmask=None,
    return_logprob=False)
splice(hidden, embeddings, start)
equinox.swap_norms(model)
"""

SEEDED_TOKENS = {
    ("unfiltered", "float32"): [1906, 962, 262, 2007, 2306, 2613],
    ("unfiltered", "bfloat16"): [1906, 962, 263, 2007, 2306, 2613],
    ("greedy", "float32"): [2605, 660, 1220, 1769, 2530, 1779],
    ("greedy", "bfloat16"): [43, 155, 47, 1769, 1145, 1020],
    ("top_k", "float32"): [2068, 984, 157, 2069, 2306, 2598],
    ("top_k", "bfloat16"): [2068, 1089, 226, 2069, 2307, 2590],
    ("top_p", "float32"): [1901, 976, 265, 2007, 2306, 2613],
    ("top_p", "bfloat16"): [1906, 976, 250, 2007, 2306, 2613],
    ("all", "float32"): [1882, 1029, 286, 2069, 2307, 2601],
    ("all", "bfloat16"): [1847, 1001, 286, 2083, 2307, 2652],
}  # fmt: skip


def released_signatures():
    for entry in SIGNATURES.replace("\n    ", " ").strip().splitlines():
        name, parameters = entry.split("(", 1)
        yield pytest.param(name, inspect.signature(eval(f"lambda {parameters[:-1]}: 0")), id=name)


@pytest.mark.parametrize("name, released", list(released_signatures()))
def test_a_released_call_means_the_same(name, released):
    present = inspect.signature(operator.attrgetter(name)(jk)).parameters
    kept = [
        p.replace(annotation=p.empty) for p in present.values() if p.name in released.parameters
    ]
    added = [p for p in present.values() if p.name not in released.parameters]
    assert inspect.Signature(kept) == released
    assert all(p.kind == p.KEYWORD_ONLY and p.default is not p.empty for p in added)


def test_the_released_constants_and_attributes():
    assert [(s.name, s.value) for s in jk.Status][:4] == [
        ("RUNNING", 0), ("FINISHED", 1), ("REJECTED", 2), ("STUCK", 3),
    ]  # fmt: skip
    assert jk.Comparison._fields == ("mismatches", "max_abs_error", "max_rel_error", "worst_index")
    assert issubclass(jk.GrammarError, ValueError)
    guide = jk.Guide(jk.Vocabulary([b"a", None], stop_tokens=[1]), [None])
    state = guide.start(0)
    assert (guide.capacity, state.status, state.done) == (2 << 20, jk.Status.RUNNING, False)


def logits_of(shape, dtype):
    """From integer arithmetic, since NumPy does not promise to keep its random streams."""
    index = np.arange(np.prod(shape), dtype=np.uint64).reshape(shape)
    return ((index * index * 2654435761 % 1000003) / 1000003 * 12).astype(jnp.dtype(dtype))


SETTINGS = {
    "unfiltered": {},
    "greedy": {"temperature": 0},
    "top_k": {"top_k": 50, "temperature": 0.7},
    "top_p": {"top_p": 0.9},
    "all": {"top_k": 300, "top_p": 0.8, "min_p": 0.05, "temperature": 1.3},
}


def draw(module, settings, dtype):
    return module.sample(jax.random.key(7), logits_of((6, 3001), dtype), **SETTINGS[settings])


@pytest.mark.parametrize("module", [jk, jk.reference], ids=["kernel", "reference"])
@pytest.mark.parametrize("settings, dtype", SEEDED_TOKENS)
def test_a_seed_gives_the_released_tokens(module, settings, dtype):
    assert draw(module, settings, dtype).tolist() == SEEDED_TOKENS[settings, dtype]


def generate_under_a_schema():
    vocab = jk.Vocabulary([*(bytes([b]) for b in range(256)), None], stop_tokens=[256])
    properties = {"name": {"type": "string", "pattern": "^[a-z]{3,6}$"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["name", "age"]}
    guide = jk.Guide(vocab, [jk.Grammar.from_json_schema(schema)])

    def step(state, key):
        token = jk.sample(key, logits_of((257,), "float32") / 4, bitmask=guide.bitmask(state))
        return guide.advance(state, token), token

    keys = jax.random.split(jax.random.key(3), 64)
    return vocab.decode(jax.lax.scan(step, guide.start(0), keys)[1])


def test_a_seed_gives_the_released_text_under_a_schema():
    assert generate_under_a_schema() == '{"name" :"evf" , "age":-858559038044029429994403345}'
