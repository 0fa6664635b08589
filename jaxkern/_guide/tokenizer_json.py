"""Works out the bytes of every token from the contents of a tokenizer.json."""

import codecs
import functools
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

MAX_TOKENS = 1 << 24
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokens(NamedTuple):
    texts: list[bytes | None]  # As each reads in the middle of a text; None for a special one.
    names: dict[str, int]  # Of the special ones.
    stop_token: int | None = None


def tokens_of(config: dict[str, Any]) -> Tokens:
    model = config["model"]
    vocab = model["vocab"]
    if isinstance(vocab, dict):
        pieces = {token: piece for piece, token in vocab.items()}
        special = [vocab.get(model.get("unk_token"))]
    else:
        pieces = {token: piece for token, (piece, _) in enumerate(vocab)}
        special = [model.get("unk_id")]
    for added in config.get("added_tokens") or ():
        content = added["content"]
        if added.get("special"):
            special.append(added["id"])
        elif added.get("normalized"):  # It is stored as it was given, and decoded as normalized.
            content = functools.reduce(_normalized, _steps(config.get("normalizer")), content)
        pieces[added["id"]] = content
    if set(map(type, pieces)) != {int} or min(pieces) < 0 or max(pieces) >= MAX_TOKENS:
        raise ValueError(f"model.vocab must hold token ids from 0 to {MAX_TOKENS - 1}")

    decode = _decoder_of(config)
    texts: list[bytes | None] = [None] * (max(pieces) + 1)
    for token, piece in pieces.items():
        texts[token] = decode(piece)
    special_ids = pieces.keys() & special
    for token in special_ids:
        texts[token] = None
    return Tokens(texts, {pieces[token]: token for token in special_ids})


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "decoders"):
            for step in stage.get(key) or ():
                yield from _steps(step)
    elif stage:
        yield stage


def _normalized(text: str, step: dict[str, Any]) -> str:
    """The steps that are left out, such as a precompiled map, keep visible ASCII as it is."""
    match step:
        case {"type": "Prepend", "prepend": prefix}:
            return prefix + text
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return text.replace(old, new)
        case {"type": "Lowercase"} | {"type": "BertNormalizer", "lowercase": True}:
            return text.lower()
        case {"type": "NFC" | "NFD" | "NFKC" | "NFKD"}:
            return unicodedata.normalize(step["type"], text)
        case {"type": "Strip", "strip_left": left, "strip_right": right}:
            text = text.lstrip() if left else text
            return text.rstrip() if right else text
    return text


def _decoder_of(config: dict[str, Any]) -> Callable[[str], bytes]:
    """What the tokenizer's decoder does to one piece in the middle of a text."""
    steps = list(_steps(config.get("decoder"))) or [
        step
        for step in _steps(config.get("pre_tokenizer"))
        if step["type"] in ("ByteLevel", "Metaspace")
    ]
    if not steps:
        raise ValueError(
            "it has no decoder, so the bytes of its tokens are unknown; pass them to "
            "Vocabulary(...) instead"
        )
    edits: list[Callable[[str], str]] = []
    encode: Callable[[str], bytes] = str.encode
    fused = False
    for step in steps:
        kind = step["type"]
        if kind == "ByteLevel":
            encode, fused = _decode_byte_level, True
        elif kind == "ByteFallback":
            encode = _decode_byte_piece
        elif kind == "Fuse":
            fused = True
        elif not (kind == "Strip" and fused):  # That trims only the ends of the whole text.
            edits.append(_edit_of(step))

    def decode(piece: str) -> bytes:
        for edit in edits:
            piece = edit(piece)
        return encode(piece)

    return decode if edits else encode


def _edit_of(step: dict[str, Any]) -> Callable[[str], str]:
    match step:
        case {"type": "Metaspace", "replacement": old} | {"type": "BPEDecoder", "suffix": old}:
            return lambda piece: piece.replace(old, " ")
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return lambda piece: piece.replace(old, new)
        case {"type": "WordPiece"}:
            raise ValueError(
                "WordPiece is not supported, because its first token decodes differently from the "
                "rest, as '##ing' and not 'ing'. To go on from a prompt, pass each token's bytes "
                "in the middle of a text to Vocabulary(...)"
            )
    raise ValueError(f"its decoder step {json.dumps(step)} is not supported")


def _byte_level_alphabet() -> str:
    """Byte-level BPE writes visible Latin-1 bytes as themselves, and the rest from U+0100 on."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return "".join(chr(0x100 + hidden.index(b) if b in hidden else b) for b in range(256))


_BYTE_LEVEL = codecs.charmap_build(_byte_level_alphabet())


def _decode_byte_level(piece: str) -> bytes:
    try:
        return codecs.charmap_encode(piece, "strict", _BYTE_LEVEL)[0]
    except UnicodeEncodeError:  # Added tokens are stored as plain text.
        return piece.encode()


def _decode_byte_piece(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.encode()
