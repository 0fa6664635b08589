"""The public Vocabulary class."""

from __future__ import annotations

import hashlib
import itertools
import types
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

import numpy as np
import numpy.typing as npt

from jaxkern._guide import generation_config, host_checks, plans, token_index, tokenizers
from jaxkern._guide.tokenizer_json import MAX_TOKENS
from jaxkern._serialization import versioned_pickles
from jaxkern.grammar._limits import shown
from jaxkern.grammar._passes.distances import Alphabet

_MAX_TEXT_BYTES = 1 << 30  # The index holds offsets into the text as int32.


@versioned_pickles
class Vocabulary:
    """The bytes of each of a model's tokens.

    Args:
        tokens: For each id, its bytes, or None for a special token.
        stop_tokens: The ids that end a generation. They are never read as text.
        size: The width of the model's logits, if it is padded past `len(tokens)`.
        special_tokens: The ids of special tokens by their names, which is how a marker finds one.
    """

    def __init__(
        self,
        tokens: Iterable[bytes | None],
        *,
        stop_tokens: SupportsIndex | Iterable[SupportsIndex],
        size: int | None = None,
        special_tokens: Mapping[str, SupportsIndex] | None = None,
    ) -> None:
        self._tokens = _checked_tokens(tokens)
        self._size = len(self._tokens)
        if size is not None:
            self._size = host_checks.whole_number("Vocabulary", "size", size)
        # Some tokenizers name special tokens that their model has no logit for.
        if not 0 < self._size <= MAX_TOKENS or any(self._tokens[self._size :]):
            raise ValueError(
                f"Vocabulary: size must be from the number of tokens, {len(self._tokens)}, to "
                f"{MAX_TOKENS} and above 0, got {self._size}"
            )
        self._stop_tokens = _checked_stop_tokens(stop_tokens, min(len(self._tokens), self._size))
        names = _checked_names(special_tokens, self._tokens, self._stop_tokens)
        self._special_tokens = {name: token for name, token in names if token < self._size}
        self._tokens = self._tokens[: self._size]

        texts = [text or b"" for text in self._tokens]
        for token in self._stop_tokens:
            texts[token] = b""
        self._texts = texts
        self._index = token_index.build(texts, self._stop_tokens, self._size)
        self._alphabet = _alphabet_of(texts)
        self._trie = plans.token_trie(self._index)
        # It covers all that the kernels read: the size, the stop tokens and every token's text.
        digest = hashlib.sha256(self._size.to_bytes(4, "little"))
        digest.update(self._index.masks[: token_index.PLAIN_MASKS].tobytes())
        digest.update(self._index.offsets.tobytes() + self._index.text.tobytes())
        self._digest = digest.digest()

    @classmethod
    def from_tokenizer(
        cls,
        tokenizer: Any,
        *,
        size: int | None = None,
        stop_tokens: SupportsIndex | Iterable[SupportsIndex] | None = None,
        special_tokens: Mapping[str, SupportsIndex] | None = None,
    ) -> Vocabulary:
        """The vocabulary of a tokenizer, each token read as in the middle of a text.

        Args:
            tokenizer: A `tokenizers`, `transformers`, `tiktoken`, `sentencepiece` or
                `mistral-common` object, or the path of a `tokenizer.json`.
            size: The width of the model's logits, if it is padded.
            stop_tokens: Ids that end a generation. The default is the tokenizer's own, and those of
                the model's `generation_config.json` if it is in the same folder or already in the
                Hugging Face cache.
            special_tokens: More tokens to read as special and not as text, as ids by their names.
        """
        texts, names, own_stop_token = tokenizers.read(tokenizer)
        for name, token in _ids_by_name(special_tokens).items():
            if not 0 <= token < len(texts):
                raise ValueError(
                    f"Vocabulary.from_tokenizer: special_tokens[{name!r}] must be an id from 0 to "
                    f"{len(texts) - 1}, got {token}"
                )
            texts[token], names[name] = None, token
        if stop_tokens is None:
            named = [own_stop_token, *generation_config.stop_tokens_beside(tokenizer)]
            # A config may be a larger model's, whose ids this tokenizer lacks.
            stop_tokens = [token for token in named if token is not None and token < len(texts)]
            if not stop_tokens:
                raise ValueError(
                    "Vocabulary.from_tokenizer: this tokenizer names no stop token; pass their "
                    "ids, as in stop_tokens=[2]"
                )
        return cls(texts, stop_tokens=stop_tokens, size=size, special_tokens=names)

    @property
    def tokens(self) -> tuple[bytes | None, ...]:
        """The bytes of each id below the padding, or None for a special token."""
        return self._tokens

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end a row."""
        return self._stop_tokens

    @property
    def special_tokens(self) -> Mapping[str, int]:
        """The id of each special or stop token that has a name, such as `<|im_start|>`."""
        return types.MappingProxyType(self._special_tokens)

    @property
    def size(self) -> int:
        """The width of the logits, padding included."""
        return self._size

    def decode(self, tokens: npt.ArrayLike, *, special: bool = False) -> str:
        """The text that a guide reads in one row of ids. Ids that have no text are left out.

        Args:
            tokens: `int[N]`.
            special: Whether to write special tokens by their names, as `Tools.parse` needs. Stop
                tokens are left out either way.
        """
        names = {
            token: name.encode()
            for name, token in (self._special_tokens.items() if special else ())
            if token not in self._stop_tokens
        }
        ids = (token for token in _checked_row(tokens) if 0 <= token < len(self._texts))
        texts = (names.get(token, self._texts[token]) for token in ids)
        return b"".join(texts).decode(errors="replace")

    # A guide carries its vocabulary as static data, so equal ones must share compiled programs.
    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Vocabulary)
            and (self._digest, self._special_tokens) == (other._digest, other._special_tokens)
        )

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<Vocabulary of size {self._size}, stop tokens {list(self._stop_tokens)}>"


def _checked_tokens(tokens: Iterable[bytes | None]) -> tuple[bytes | None, ...]:
    # Iterating a dict from bytes to ids gives its keys, which is right only if they are in order.
    is_unordered = isinstance(tokens, set | frozenset) or (
        isinstance(tokens, Mapping) and list(tokens.values()) != list(range(len(tokens)))
    )
    if is_unordered or not np.iterable(tokens) or isinstance(tokens, host_checks.TEXT_TYPES):
        raise TypeError(
            "Vocabulary: tokens must list each token's bytes in the order of their ids, got "
            f"{type(tokens).__name__}"
        )
    listed = tuple(itertools.islice(tokens, MAX_TOKENS + 1))
    if len(listed) > MAX_TOKENS:
        raise ValueError(f"Vocabulary: tokens passes the limit of {MAX_TOKENS:,} tokens")
    for token, text in enumerate(listed):
        if text is not None and not isinstance(text, bytes):
            raise TypeError(
                f"Vocabulary: tokens[{token}] must be bytes or None, got {type(text).__name__}"
            )
    if sum(map(len, filter(None, listed))) > _MAX_TEXT_BYTES:
        raise ValueError(f"Vocabulary: tokens passes the limit of {_MAX_TEXT_BYTES:,} bytes in all")
    return listed


def _checked_stop_tokens(stop_tokens: object, count: int) -> tuple[int, ...]:
    listed = list(host_checks.token_ids("Vocabulary", "stop_tokens", stop_tokens))
    ids = tuple(dict.fromkeys(listed))
    if not ids or not all(0 <= token < count for token in ids):
        raise ValueError(
            f"Vocabulary: stop_tokens must be one or more ids from 0 to {count - 1}, got {listed}"
        )
    return ids


def _ids_by_name(names: object) -> dict[str, int]:
    names = {} if names is None else names
    if not isinstance(names, Mapping) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"Vocabulary: special_tokens must map names to ids, got {shown(names)}")
    return {
        name: host_checks.whole_number("Vocabulary", f"special_tokens[{name!r}]", value)
        for name, value in names.items()
    }


def _checked_names(
    names: object, tokens: tuple[bytes | None, ...], stop_tokens: tuple[int, ...]
) -> list[tuple[str, int]]:
    """In order of id, so that equal vocabularies export alike."""
    checked = {text.decode(errors="replace"): t for t in stop_tokens if (text := tokens[t])}
    for name, token in _ids_by_name(names).items():
        if not 0 <= token < len(tokens) or (tokens[token] and token not in stop_tokens):
            raise ValueError(
                f"Vocabulary: special_tokens[{name!r}] must be the id of a token that is None in "
                f"tokens, got {token}"
            )
        checked[name] = token
    return sorted(checked.items(), key=lambda pair: pair[::-1])


def _checked_row(tokens: npt.ArrayLike) -> list[int]:
    wanted = "Vocabulary.decode: tokens must be one row, int[N]"
    if hasattr(tokens, "tokens"):
        raise ValueError(f"{wanted}, got a {type(tokens).__name__}; pass a row of its tokens")
    try:
        ids = list(host_checks.token_ids("Vocabulary.decode", "tokens", tokens))
    except TypeError as error:  # `decode` reports every fault as a ValueError.
        raise ValueError(str(error)) from None
    try:
        array = np.asarray(tokens)
    except ValueError:
        raise ValueError(f"{wanted}, got rows of different lengths") from None
    if array.ndim != 1:
        raise ValueError(f"{wanted}, got {array.dtype}{list(array.shape)}")
    return ids


def _alphabet_of(texts: list[bytes]) -> Alphabet:
    singles = bytes({text[0] for text in texts if len(text) == 1})
    if len(singles) == 256:
        return Alphabet()
    longer = sorted({text for text in texts if text.translate(None, singles)})
    return Alphabet(sum(1 << byte for byte in singles), longer)
