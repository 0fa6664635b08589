"""Finds the stop tokens in a model's generation_config.json, which its tokenizer may not name."""

import json
import os
from pathlib import Path
from typing import Any

from jaxkern._guide import host_checks

_NAME = "generation_config.json"


def stop_tokens_beside(tokenizer: Any) -> list[int]:
    """Empty unless the file is on this machine. It is never downloaded."""
    path = _path_beside(tokenizer)
    if path is None or not path.is_file():
        return []
    try:
        ids = json.loads(path.read_bytes()).get("eos_token_id")
        return [] if ids is None else list(host_checks.token_ids(_NAME, "eos_token_id", ids))
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"Vocabulary.from_tokenizer: cannot read the stop tokens in {path}: {error}. Pass "
            "their ids, as in stop_tokens=[2]"
        ) from None


def _path_beside(tokenizer: Any) -> Path | None:
    if isinstance(tokenizer, str | os.PathLike):
        return Path(tokenizer).with_name(_NAME)
    if not hasattr(tokenizer, "all_special_ids"):
        return None
    if own_file := tokenizer.init_kwargs.get("tokenizer_path"):  # As MistralCommonBackend has.
        return Path(own_file).with_name(_NAME)
    source = os.fspath(tokenizer.name_or_path)
    if os.path.isdir(source):
        return Path(source, _NAME)

    import huggingface_hub  # transformers requires it

    try:
        cached = huggingface_hub.try_to_load_from_cache(source, _NAME)
    except ValueError:  # It is not the name of a model.
        return None
    return Path(cached) if isinstance(cached, str) else None
