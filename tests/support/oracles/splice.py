"""`splice` and `merge_embeddings` as NumPy loops, and checks of the ops against them."""

import jax
import numpy as np

import jaxkern as jk
from support.helpers import assert_same, run


def spliced(hidden, embeddings, start):
    result = hidden.copy()
    embeddings = np.broadcast_to(embeddings, (*hidden.shape[:-2], *embeddings.shape[-2:]))
    for sequence in np.ndindex(hidden.shape[:-2]):
        at = int(np.broadcast_to(start, hidden.shape[:-2])[sequence])
        for token, row in enumerate(embeddings[sequence], at):
            if 0 <= token < hidden.shape[-2]:
                result[sequence][token] = row
    return result


def merged(hidden, embeddings, mask, offset=0):
    result = hidden.copy()
    index = int(np.ravel(offset)[0])
    for sequence in np.ndindex(hidden.shape[:-2]):
        if embeddings.ndim > 2 or np.ndim(offset):
            index = int(np.broadcast_to(offset, hidden.shape[:-2])[sequence])
        rows = embeddings[sequence] if embeddings.ndim > 2 else embeddings
        for token in np.flatnonzero(mask[sequence]):
            result[sequence][token] = rows[index] if 0 <= index < len(rows) else np.nan
            index += 1
    return result


def check_splice(*args):
    assert_same(run("splice", jk.splice, *args), spliced(*args))
    assert_same(jax.jit(jk.reference.splice)(*args), spliced(*args))


def check_merge(hidden, embeddings, mask, offset=0):
    def both(*args):
        return [m.merge_embeddings(*args[:3], offset=args[3]) for m in (jk, jk.reference)]

    for result in run("merge_embeddings", both, hidden, embeddings, mask, offset):
        assert_same(result, merged(hidden, embeddings, mask, offset))
