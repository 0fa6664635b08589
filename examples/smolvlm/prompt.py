"""The tokenizer, and the chat prompt that holds an image and a question."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from examples.smolvlm.config import Config
from examples.smolvlm.images import split_image

START = "<|im_start|>"
END = "<end_of_utterance>"
IMAGE = "<image>"
BORDER = "<fake_token_around_image>"
WHOLE_IMAGE = "<global-img>"
TILE = "<row_{}_col_{}>"
MAX_SPLITS = 4


class Prompt(NamedTuple):
    tokens: jax.Array  # int32[length]
    is_image: jax.Array  # bool[length]: the placeholders that the image's embeddings replace
    tiles: jax.Array  # f32[tiles, size, size, 3]


def load_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())


def byte_tokenizer() -> Tokenizer:
    """A token for each byte, and the prompt's special tokens. It goes with random weights."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    numbers = range(1, MAX_SPLITS + 1)
    tiles = [TILE.format(row, column) for row in numbers for column in numbers]
    tokenizer.add_special_tokens([START, END, IMAGE, BORDER, WHOLE_IMAGE, *tiles])
    return tokenizer


def special_id(tokenizer: Tokenizer, name: str) -> int:
    token = tokenizer.token_to_id(name)
    if token is None:
        raise ValueError(f"the tokenizer is not SmolVLM's: it has no {name}")
    return token


def build_prompt(
    config: Config, tokenizer: Tokenizer, image: Image.Image, question: str, splits: int
) -> Prompt:
    # Encode "<image>" in a question as its characters. Special tokens go in by id alone.
    tokenizer.encode_special_tokens = True

    def text(string: str) -> list[int]:
        return tokenizer.encode(string).ids

    def special(*names: str) -> list[int]:
        return [special_id(tokenizer, name) for name in names]

    tiles, (rows, columns) = split_image(image, config.tile_size, splits)
    placeholders = special(IMAGE) * config.tokens_per_side**2

    ids = special(START) + text("User:")
    for row in range(1, rows + 1):
        for column in range(1, columns + 1):
            ids += special(BORDER, TILE.format(row, column)) + placeholders
        ids += text("\n" if row < rows else "\n\n")
    ids += special(BORDER, WHOLE_IMAGE) + placeholders + special(BORDER)
    ids += text(question) + special(END) + text("\nAssistant:")

    tokens = jnp.array(ids, jnp.int32)
    return Prompt(tokens, tokens == special_id(tokenizer, IMAGE), jnp.asarray(tiles))
