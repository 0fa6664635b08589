"""The public Vocabulary class."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
import numpy.typing as npt

from jaxkern._guide import token_index, tokenizers
from jaxkern.grammar._limits import MAX_DEPTH
from jaxkern.grammar._passes.distances import Alphabet


class Vocabulary:
    """The bytes of each of a model's tokens.

    Args:
        tokens: For each id, its bytes, or None for a special token.
        stop_tokens: The ids that end a generation. They are never read as text.
        size: The width of the model's logits, if it is padded past `len(tokens)`.
    """

    __module__ = "jaxkern"

    def __init__(
        self,
        tokens: Iterable[bytes | None],
        *,
        stop_tokens: SupportsIndex | Iterable[SupportsIndex],
        size: int | None = None,
    ) -> None:
        self._tokens = tuple(tokens)
        for token, text in enumerate(self._tokens):
            if text is not None and not isinstance(text, bytes):
                raise TypeError(
                    f"Vocabulary: tokens[{token}] must be bytes or None, got {type(text).__name__}"
                )
        self._size = len(self._tokens) if size is None else _checked_int("size", size)
        # Some tokenizers name special tokens that their model has no logit for.
        if not 0 < self._size <= tokenizers.MAX_TOKENS or any(self._tokens[self._size :]):
            raise ValueError(
                f"Vocabulary: size must be from the number of tokens, {len(self._tokens)}, to "
                f"{tokenizers.MAX_TOKENS} and above 0, got {self._size}"
            )
        self._tokens = self._tokens[: self._size]
        self._stop_tokens = _checked_stop_tokens(stop_tokens, len(self._tokens))

        texts = [text or b"" for text in self._tokens]
        for token in self._stop_tokens:
            texts[token] = b""
        self._texts = texts
        self._index = token_index.build(texts, self._stop_tokens, self._size)
        self._alphabet = _alphabet_of(texts)
        # Brackets nest, and inside them a string and then one character.
        brackets = np.cumsum(np.isin(self._index.text, list(b"[{")), dtype=np.int32)
        most_brackets = np.diff(np.concatenate([[0], brackets])[self._index.offsets]).max()
        self._max_pushes = min(int(most_brackets) + 2, MAX_DEPTH)
        digest = hashlib.sha256(np.asarray(self._index.masks[: token_index.PLAIN_MASKS]).tobytes())
        digest.update(self._index.offsets.tobytes() + self._index.text.tobytes())
        self._digest = digest.digest()

    @classmethod
    def from_tokenizer(
        cls,
        tokenizer: Any,
        *,
        size: int | None = None,
        stop_tokens: SupportsIndex | Iterable[SupportsIndex] | None = None,
    ) -> Vocabulary:
        """The vocabulary of a tokenizer, each token read as in the middle of a text.

        Args:
            tokenizer: A `tokenizers`, `transformers`, `tiktoken` or `sentencepiece` object, or the
                path of a `tokenizer.json`.
            size: The width of the model's logits, if it is padded.
            stop_tokens: Ids that end a generation. The default is the tokenizer's own.
        """
        texts, own_stop_token = tokenizers.read(tokenizer)
        if stop_tokens is None:
            stop_tokens = own_stop_token
        if stop_tokens is None:
            raise ValueError(
                "Vocabulary.from_tokenizer: this tokenizer names no stop token; pass their ids, "
                "as in stop_tokens=[2]"
            )
        return cls(texts, stop_tokens=stop_tokens, size=size)

    @property
    def tokens(self) -> tuple[bytes | None, ...]:
        """The bytes of each id below the padding, or None for a special token."""
        return self._tokens

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return self._stop_tokens

    @property
    def size(self) -> int:
        """The width of the logits, padding included."""
        return self._size

    def decode(self, tokens: npt.ArrayLike) -> str:
        """The text that a guide reads in one row of ids. Ids that have no text are left out."""
        ids = np.asarray(tokens)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(
                "Vocabulary.decode: tokens must be one row, int[N], got "
                f"{ids.dtype}{list(ids.shape)}"
            )
        texts = (self._texts[token] for token in ids.tolist() if 0 <= token < len(self._texts))
        return b"".join(texts).decode(errors="replace")

    # A guide carries its vocabulary as static data, so equal ones must share compiled programs.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<Vocabulary of size {self._size}, stop tokens {list(self._stop_tokens)}>"


def _checked_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"Vocabulary: {name} must be an int, got {value!r}")
    return operator.index(value)


def _checked_stop_tokens(stop_tokens: object, count: int) -> tuple[int, ...]:
    listed = np.ravel(list(stop_tokens) if np.iterable(stop_tokens) else [stop_tokens]).tolist()
    ids = tuple(dict.fromkeys(_checked_int("each of stop_tokens", token) for token in listed))
    if not ids or not all(0 <= token < count for token in ids):
        raise ValueError(
            f"Vocabulary: stop_tokens must be one or more ids from 0 to {count - 1}, got {listed}"
        )
    return ids


def _alphabet_of(texts: list[bytes]) -> Alphabet:
    singles = bytes({text[0] for text in texts if len(text) == 1})
    if len(singles) == 256:
        return Alphabet()
    longer = sorted({text for text in texts if text.translate(None, singles)})
    return Alphabet(sum(1 << byte for byte in singles), longer)
