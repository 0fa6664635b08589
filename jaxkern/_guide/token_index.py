"""The arrays through which the kernels find the few tokens that need a walk.

cpp/ops/guide/tokens.h reads them, and mirrors the constants.
"""

import re
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from jaxkern.grammar._regular.charset import NOT_PLAIN

Array = TypeVar("Array")

# Rows of `masks`. Row PLAIN_MASKS + n holds the plain tokens of at most n characters.
STOP_MASK, REAL_MASK, PLAIN_MASKS = range(3)
_MAX_PLAIN_CHARACTERS = 128
# A token's bucket is its first byte, or after a leading space 256 plus its second, since a third of
# all tokens start with a space. The last two buckets list the tokens that are not plain a second
# time: those that might go on in a JSON string, and those that cannot.
_QUOTABLE_BUCKET, _UNQUOTABLE_BUCKET, _BUCKETS = range(512, 515)
_HEAD_BYTES = 8

_NOT_PLAIN = re.compile(f"[{re.escape(NOT_PLAIN)}\udc80-\udcff]")
_UNQUOTABLE = re.compile(rb'[\x80-\xbf]|[^"]*[\x00-\x1f]')


class TokenIndex(NamedTuple, Generic[Array]):
    masks: Array  # int32[kinds, words]
    offsets: Array  # int32[size + 1], into `text`
    text: Array  # uint8[bytes]
    buckets: Array  # int32[_BUCKETS + 1], into `entries`
    entries: Array  # int32[count, 4]: a token, its length and its first 8 bytes


def build(
    texts: Sequence[bytes], stop_tokens: Sequence[int], size: int
) -> TokenIndex[npt.NDArray[np.integer]]:
    """`texts` is empty for each token that is not read as text."""
    lengths = np.zeros(size, np.int32)
    lengths[: len(texts)] = np.fromiter(map(len, texts), np.int32, len(texts))
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    text = np.frombuffer(b"".join(texts) + bytes(_HEAD_BYTES), np.uint8)
    characters = np.zeros(size, np.int32)
    characters[: len(texts)] = np.fromiter(map(_plain_length, texts), np.int32, len(texts))

    masks = np.zeros((PLAIN_MASKS + characters.max() + 1, -(-size // 32)), np.uint32)
    _set_bits(masks, STOP_MASK, np.asarray(stop_tokens))
    _set_bits(masks, REAL_MASK, np.arange(len(texts)))
    _set_bits(masks, PLAIN_MASKS + characters[characters > 0], np.flatnonzero(characters))
    masks[PLAIN_MASKS:] = np.bitwise_or.accumulate(masks[PLAIN_MASKS:])

    readable = np.flatnonzero(lengths)
    not_plain = readable[characters[readable] == 0]
    tokens = np.concatenate([readable, not_plain])
    heads = np.lib.stride_tricks.sliding_window_view(text, _HEAD_BYTES)[offsets[tokens]]
    first, second = heads[:, :2].T.astype(np.int32)
    bucket = np.where((first == ord(" ")) & (lengths[tokens] > 1), 256 + second, first)
    bucket[len(readable) :] = [
        _UNQUOTABLE_BUCKET if _UNQUOTABLE.match(texts[token]) else _QUOTABLE_BUCKET
        for token in not_plain.tolist()
    ]
    # Neighbours that start alike and are alike in length keep a warp together.
    length_class = np.log2(np.maximum(lengths[tokens], _HEAD_BYTES) - 1).astype(np.int32)
    order = np.lexsort((heads.view(">u8")[:, 0], -length_class, bucket))
    entries = np.column_stack([tokens, lengths[tokens], heads.view("<i4")])[order]
    buckets = np.searchsorted(bucket[order], np.arange(_BUCKETS + 1))
    return TokenIndex(
        masks.view(np.int32),
        offsets,
        text,
        buckets.astype(np.int32),
        np.pad(entries, ((0, 1), (0, 0))).astype(np.int32),  # Never empty.
    )


def _plain_length(token: bytes) -> int:
    """The number of characters of a plain token, and 0 for any other."""
    text = token.decode(errors="surrogateescape")
    return 0 if len(text) > _MAX_PLAIN_CHARACTERS or _NOT_PLAIN.search(text) else len(text)


def _set_bits(
    masks: npt.NDArray[np.uint32], rows: npt.ArrayLike, tokens: npt.NDArray[np.integer]
) -> None:
    np.bitwise_or.at(masks, (np.asarray(rows), tokens // 32), (1 << tokens % 32).astype(np.uint32))
