"""Reads the bytes of every token out of a tokenizer, without importing its library."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxkern._guide.tokenizer_json import Tokens, tokens_of


def read(tokenizer: Any) -> Tokens:
    if isinstance(tokenizer, str | os.PathLike):
        return _from_config(_load_file, tokenizer, os.fspath(tokenizer))
    if hasattr(tokenizer, "all_special_ids"):
        return _from_transformers(tokenizer)
    if hasattr(tokenizer, "to_str") or _is_compiled(tokenizer):
        return _from_config(_describe, tokenizer, "the tokenizer")
    if hasattr(tokenizer, "decode_single_token_bytes"):
        return _from_tiktoken(tokenizer)
    if hasattr(tokenizer, "instruct_tokenizer"):
        return _from_mistral(tokenizer.instruct_tokenizer.tokenizer)
    if hasattr(tokenizer, "n_words"):
        return _from_mistral(tokenizer)
    if hasattr(tokenizer, "id_to_piece"):
        return _from_sentencepiece(tokenizer)
    raise TypeError(
        "Vocabulary.from_tokenizer: tokenizer must be a tokenizers, transformers, tiktoken, "
        "sentencepiece or mistral-common object, or the path of a tokenizer.json, got "
        + type(tokenizer).__name__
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
    elif hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer"):
        return read(tokenizer.tokenizer)
    else:
        raise TypeError(
            f"Vocabulary.from_tokenizer: {type(tokenizer).__name__} has no tokenizers, "
            "sentencepiece or mistral-common back end to read; pass each token's bytes to "
            "Vocabulary(...) instead"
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


def _from_mistral(tokenizer: Any) -> Tokens:
    if not hasattr(tokenizer, "id_to_byte_piece"):
        return _from_sentencepiece(tokenizer._model)  # Nothing public tells byte pieces from text.
    texts = [tokenizer.id_to_byte_piece(token) or None for token in range(tokenizer.n_words)]
    names = {tokenizer.id_to_piece(token): token for token, text in enumerate(texts) if not text}
    return Tokens(texts, names, tokenizer.eos_id)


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
    if not hasattr(tokenizer, "get_vocab"):
        return json.loads(tokenizer.to_str())
    added_tokens = [
        {"id": token, "content": added.content, "special": True}
        if added.special
        else {"id": token, "content": tokenizer.id_to_token(token)}  # Normalized, if it is to be.
        for token, added in tokenizer.get_added_tokens_decoder().items()
    ]
    if type(tokenizer.model).__name__ != "BPE" or tokenizer.decoder is None:
        return json.loads(tokenizer.to_str()) | {"added_tokens": added_tokens}
    # Writing out and parsing the merges would double the time that a vocabulary takes.
    return {
        "model": {"vocab": tokenizer.get_vocab(False), "unk_token": tokenizer.model.unk_token},
        "decoder": json.loads(tokenizer.decoder.__getstate__()),
        "added_tokens": added_tokens,
    }


def _from_config(config_of: Callable[[Any], Any], source: Any, name: str) -> Tokens:
    try:
        return tokens_of(config_of(source))
    except KeyError as error:
        problem = f"it has no field {error}"
    except (ValueError, TypeError, AttributeError) as error:
        problem = str(error)
    raise ValueError(f"Vocabulary.from_tokenizer: cannot read {name} as tokenizer.json: {problem}")
