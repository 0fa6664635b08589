"""A vocabulary as arrays, arranged so that the kernels run few tokens through the automaton.

A *plain* token is whole characters, none of which can end a string or a line (see `NOT_PLAIN`).
Where a grammar takes any such text, a precomputed mask answers for all of them. Elsewhere, buckets
by first byte let the kernels skip every token whose first byte is refused.

cpp/ops/guide/token_index.h reads the same layout.
"""

import re
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from jaxkern.grammar._regular.charset import NOT_PLAIN

Array = TypeVar("Array")

# Rows of `masks`: the stop tokens, every id but the padding, and the tokens that cannot be valid
# inside a JSON string. Then row PLAIN_MASKS + n holds the plain tokens of at most n characters.
STOP_MASK, VOCABULARY_MASK, NOT_IN_STRING_MASK, PLAIN_MASKS = range(4)
_MAX_PLAIN_CHARACTERS = 128
# A token's bucket is its first byte. A third of all tokens start with a space, so theirs is
# SPACE_BUCKETS plus their second byte. The last two buckets list the tokens that are not plain a
# second time: those that might be valid inside a JSON string, and those that cannot be.
SPACE_BUCKETS = 256
IN_STRING_BUCKET, NOT_IN_STRING_BUCKET, BUCKETS = range(512, 515)
# An entry is a token's id, its length, and its first bytes, which for most tokens are all of them.
ENTRY_TOKEN, ENTRY_LENGTH, ENTRY_PREFIX = range(3)
PREFIX_BYTES = 8
ENTRY_WORDS = ENTRY_PREFIX + PREFIX_BYTES // 4
RUN_TOKENS = 32  # On the GPU, a warp walks a run of this many consecutive entries.

_NOT_PLAIN = re.compile(f"[{re.escape(NOT_PLAIN)}\udc80-\udcff]")
_NOT_IN_STRING = re.compile(rb'[\x80-\xbf]|[^"]*[\x00-\x1f]')


class TokenIndex(NamedTuple, Generic[Array]):
    masks: Array  # int32[masks, ceil(size / 32)]
    offsets: Array  # int32[size + 1], into `text`
    text: Array  # uint8[bytes]
    buckets: Array  # int32[BUCKETS + 1], into `entries`
    entries: Array  # int32[entries, ENTRY_WORDS], in order of bucket


def build(
    texts: Sequence[bytes], stop_tokens: Sequence[int], size: int
) -> TokenIndex[npt.NDArray[np.integer]]:
    """`texts` is empty for each token that is not read as text."""
    lengths = np.zeros(size, np.int32)
    lengths[: len(texts)] = np.fromiter(map(len, texts), np.int32, len(texts))
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    text = np.frombuffer(b"".join(texts) + bytes(PREFIX_BYTES), np.uint8)
    characters = np.zeros(size, np.int32)
    characters[: len(texts)] = np.fromiter(map(_plain_length, texts), np.int32, len(texts))

    masks = np.zeros((PLAIN_MASKS + characters.max() + 1, -(-size // 32)), np.uint32)
    _set_bits(masks, STOP_MASK, np.asarray(stop_tokens))
    _set_bits(masks, VOCABULARY_MASK, np.arange(len(texts)))
    _set_bits(masks, PLAIN_MASKS + characters[characters > 0], np.flatnonzero(characters))
    masks[PLAIN_MASKS:] = np.bitwise_or.accumulate(masks[PLAIN_MASKS:])

    readable = np.flatnonzero(lengths)
    not_plain = readable[characters[readable] == 0]
    tokens = np.concatenate([readable, not_plain])
    prefixes = np.lib.stride_tricks.sliding_window_view(text, PREFIX_BYTES)[offsets[tokens]]
    first, second = prefixes[:, :2].T.astype(np.int32)
    bucket = np.where((first == ord(" ")) & (lengths[tokens] > 1), SPACE_BUCKETS + second, first)
    bucket[len(readable) :] = [
        NOT_IN_STRING_BUCKET if _NOT_IN_STRING.match(texts[token]) else IN_STRING_BUCKET
        for token in not_plain.tolist()
    ]
    _set_bits(masks, NOT_IN_STRING_MASK, tokens[bucket == NOT_IN_STRING_BUCKET])
    # A warp's lanes diverge less when their tokens have similar lengths and the same first bytes.
    length_class = np.log2(np.maximum(lengths[tokens], PREFIX_BYTES) - 1).astype(np.int32)
    order = np.lexsort((prefixes.view(">u8")[:, 0], -length_class, bucket))
    # The spare entry keeps the array from being empty, which would send a call to the reference.
    entries = np.zeros((len(tokens) + 1, ENTRY_WORDS), np.int32)
    entries[:-1, ENTRY_TOKEN] = tokens[order]
    entries[:-1, ENTRY_LENGTH] = lengths[tokens[order]]
    entries[:-1, ENTRY_PREFIX:] = prefixes.view("<i4")[order]
    buckets = np.searchsorted(bucket[order], np.arange(BUCKETS + 1))
    return TokenIndex(masks.view(np.int32), offsets, text, buckets.astype(np.int32), entries)


def _plain_length(token: bytes) -> int:
    """The number of characters of a plain token, and 0 for any other."""
    text = token.decode(errors="surrogateescape")
    return 0 if len(text) > _MAX_PLAIN_CHARACTERS or _NOT_PLAIN.search(text) else len(text)


def _set_bits(
    masks: npt.NDArray[np.uint32], rows: npt.ArrayLike, tokens: npt.NDArray[np.integer]
) -> None:
    np.bitwise_or.at(masks, (np.asarray(rows), tokens // 32), (1 << tokens % 32).astype(np.uint32))
