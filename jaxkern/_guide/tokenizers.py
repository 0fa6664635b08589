"""Reads the bytes of every token out of a tokenizer, without importing its library."""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

MAX_TOKENS = 1 << 24
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_WORDPIECE_CLEANUP = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)")


class Tokens(NamedTuple):
    texts: list[bytes | None]  # As each reads in the middle of a text; None for a special one.
    names: dict[str, int]  # Of the special ones.
    stop_token: int | None = None


def read(tokenizer: Any) -> Tokens:
    if isinstance(tokenizer, str | os.PathLike):
        return _from_config(_load_file, tokenizer, os.fspath(tokenizer))
    if hasattr(tokenizer, "all_special_ids"):
        return _from_transformers(tokenizer)
    if hasattr(tokenizer, "to_str") or _is_compiled(tokenizer):
        return _from_config(_describe, tokenizer, "the tokenizer")
    if hasattr(tokenizer, "decode_single_token_bytes"):
        return _from_tiktoken(tokenizer)
    if hasattr(tokenizer, "id_to_piece"):
        return _from_sentencepiece(tokenizer)
    raise TypeError(
        "Vocabulary.from_tokenizer: tokenizer must be a tokenizers, transformers, tiktoken or "
        f"sentencepiece object, or the path of a tokenizer.json, got {type(tokenizer).__name__}"
    )


def _from_transformers(tokenizer: Any) -> Tokens:
    if hasattr(tokenizer, "backend_tokenizer"):
        texts, names, _ = _from_config(_describe, tokenizer.backend_tokenizer, "the tokenizer")
    elif hasattr(tokenizer, "sp_model"):
        # The wrapper may number the pieces differently from its model.
        by_piece = _from_sentencepiece(tokenizer.sp_model).texts
        ids = tokenizer.get_vocab()
        texts = [None] * (max(ids.values()) + 1)
        for piece, token in ids.items():
            texts[token] = by_piece[tokenizer.sp_model.piece_to_id(piece)]
        for token, added in tokenizer.added_tokens_decoder.items():
            texts[token] = None if added.special else added.content.replace("▁", " ").encode()
        names = {piece: token for piece, token in ids.items() if texts[token] is None}
    else:
        raise TypeError(
            f"Vocabulary.from_tokenizer: {type(tokenizer).__name__} has no tokenizers or "
            "sentencepiece back end to read; pass each token's bytes to Vocabulary(...) instead"
        )
    for token in tokenizer.all_special_ids:
        if token is not None and token < len(texts):
            texts[token] = None
            names[tokenizer.convert_ids_to_tokens(token)] = token
    return Tokens(texts, names, tokenizer.eos_token_id)


def _from_tiktoken(encoding: Any) -> Tokens:
    texts: list[bytes | None] = [None] * encoding.n_vocab
    for text in encoding.token_byte_values():
        texts[encoding.encode_single_token(text)] = text
    names = {name: encoding.encode_single_token(name) for name in encoding.special_tokens_set}
    return Tokens(texts, names, names.get("<|endoftext|>"))


def _from_sentencepiece(model: Any) -> Tokens:
    def text_of(token: int) -> bytes | None:
        if model.is_control(token) or model.is_unknown(token) or model.is_unused(token):
            return None
        piece: str = model.id_to_piece(token)
        if model.is_byte(token):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    texts = [text_of(token) for token in range(model.get_piece_size())]
    names = {model.id_to_piece(token): token for token, text in enumerate(texts) if text is None}
    return Tokens(texts, names, model.eos_id() if model.eos_id() >= 0 else None)


def _load_file(path: str | os.PathLike[str]) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        error.add_note(
            "Vocabulary.from_tokenizer reads a string as the path of a tokenizer.json. For a "
            "model's name or folder, pass transformers.AutoTokenizer.from_pretrained(name)"
        )
        raise


def _is_compiled(tokenizer: Any) -> bool:
    """From release 1.0, `tokenizers` encodes with such an object and not with a `Tokenizer`."""
    return type(tokenizer).__name__ == "CompiledTokenizer"


def _describe(tokenizer: Any) -> Any:
    """The parts of a `tokenizers` object's tokenizer.json that say what its tokens are."""
    if _is_compiled(tokenizer):
        _, (document,) = tokenizer.__reduce__()  # Nothing else shows its decoder.
        return json.loads(document)
    is_bpe = type(tokenizer.model).__name__ == "BPE"
    if not is_bpe or tokenizer.decoder is None or not hasattr(tokenizer, "get_vocab"):
        return json.loads(tokenizer.to_str())
    # Writing out and parsing the merges would double the time that a vocabulary takes.
    return {
        "model": {"vocab": tokenizer.get_vocab(False), "unk_token": tokenizer.model.unk_token},
        "decoder": json.loads(tokenizer.decoder.__getstate__()),
        "added_tokens": [
            {"id": token, "content": added.content, "special": added.special}
            for token, added in tokenizer.get_added_tokens_decoder().items()
        ],
    }


def _from_config(config_of: Callable[[Any], Any], source: Any, name: str) -> Tokens:
    try:
        return _tokens_of(config_of(source))
    except KeyError as error:
        problem = f"it has no field {error}"
    except (ValueError, TypeError, AttributeError) as error:
        problem = str(error)
    raise ValueError(f"Vocabulary.from_tokenizer: cannot read {name} as tokenizer.json: {problem}")


def _tokens_of(config: dict[str, Any]) -> Tokens:
    model = config["model"]
    vocab = model["vocab"]
    if isinstance(vocab, dict):
        pieces = {token: piece for piece, token in vocab.items()}
        special = [vocab.get(model.get("unk_token"))]
    else:
        pieces = {token: piece for token, (piece, _) in enumerate(vocab)}
        special = [model.get("unk_id")]
    for added in config.get("added_tokens") or ():
        pieces[added["id"]] = added["content"]
        if added.get("special"):
            special.append(added["id"])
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
        for step in stage.get("decoders") or stage.get("pretokenizers") or ():
            yield from _steps(step)
    elif stage:
        yield stage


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
    def join_word_piece(piece: str) -> str:
        prefix = step["prefix"]
        piece = piece.removeprefix(prefix) if piece.startswith(prefix) else " " + piece
        return _WORDPIECE_CLEANUP.sub("", piece) if step.get("cleanup") else piece

    match step:
        case {"type": "Metaspace", "replacement": old} | {"type": "BPEDecoder", "suffix": old}:
            return lambda piece: piece.replace(old, " ")
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return lambda piece: piece.replace(old, new)
        case {"type": "WordPiece"}:
            return join_word_piece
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
