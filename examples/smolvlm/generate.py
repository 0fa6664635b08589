"""Generation under a grammar."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from tokenizers import Tokenizer

import jaxkern as jk
from examples.smolvlm.config import Config
from examples.smolvlm.model import Cache, decode_step, prefill
from examples.smolvlm.prompt import END, Prompt, special_id
from examples.smolvlm.weights import Weights


class Sampling(NamedTuple):
    """Greedy by default. The decode loop takes these as values, so a change recompiles nothing."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


GREEDY = Sampling()


def generate(
    config: Config,
    weights: Weights,
    tokenizer: Tokenizer,
    prompt: Prompt,
    grammar: jk.Grammar,
    max_tokens: int,
    sampling: Sampling = GREEDY,
) -> str:
    """The model's reply: a whole text of `grammar`, within `max_tokens`, the stop token counted."""
    needed = len(prompt.tokens) + max_tokens
    if needed > config.max_positions:
        raise ValueError(
            f"the prompt and reply need {needed} tokens, and the model holds {config.max_positions}"
        )
    vocabulary = jk.Vocabulary.from_tokenizer(
        tokenizer, size=config.vocab_size, stop_tokens=[special_id(tokenizer, END)]
    )
    guide = jk.Guide(vocabulary, [grammar])

    logits, cache = prefill(config, weights, prompt, spare=max_tokens)
    reply = decode(config, weights, guide, logits, cache, sampling, max_tokens=max_tokens)
    if reply.state.status != jk.Status.FINISHED:
        raise ValueError(f"the model's vocabulary cannot spell a reply in {max_tokens} tokens")
    return tokenizer.decode(reply.tokens[: reply.length].tolist(), skip_special_tokens=True)


class Reply(NamedTuple):
    tokens: jax.Array  # int32[max_tokens]
    length: jax.Array  # how many of them are written
    state: jk.GuideState  # where the text stands in the grammar


@partial(jax.jit, static_argnames="max_tokens")
def decode(
    config: Config,
    weights: Weights,
    guide: jk.Guide,
    logits: jax.Array,
    cache: Cache,
    sampling: Sampling = GREEDY,
    *,
    max_tokens: int,
) -> Reply:
    """The whole decode loop, as one program. `logits` and `cache` are the prefill's."""

    def extend(reply: Reply, logits: jax.Array) -> Reply:
        token = jk.sample(
            jax.random.fold_in(jax.random.key(sampling.seed), reply.length),
            logits,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            bitmask=guide.bitmask(reply.state),
        )
        tokens = reply.tokens.at[reply.length].set(token)
        return Reply(tokens, reply.length + 1, guide.advance(reply.state, token))

    def step(carry: tuple[Reply, Cache]) -> tuple[Reply, Cache]:
        reply, cache = carry
        logits, cache = decode_step(config, weights, reply.tokens[reply.length - 1], cache)
        return extend(reply, logits), cache

    # With `max_tokens` the guide steers the text to its end in time, so `done` bounds the loop.
    state = guide.start(0, max_tokens=max_tokens)
    reply = extend(Reply(jnp.zeros(max_tokens, jnp.int32), jnp.int32(0), state), logits)
    reply, _ = lax.while_loop(lambda carry: ~carry[0].state.done, step, (reply, cache))
    return reply
