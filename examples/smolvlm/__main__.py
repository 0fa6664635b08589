"""Answers a question about an image with one of the given choices."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError

import jaxkern as jk
from examples.smolvlm.choices import spellings, with_options
from examples.smolvlm.config import Config
from examples.smolvlm.generate import generate
from examples.smolvlm.images import load_image
from examples.smolvlm.prompt import MAX_SPLITS, build_prompt, byte_tokenizer, load_tokenizer
from examples.smolvlm.weights import download, load_weights, random_weights


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.smolvlm", description=__doc__)
    parser.add_argument("image", type=Path, help="an image file")
    parser.add_argument("question")
    parser.add_argument("--choices", nargs="*", default=[], help="the answers to choose from")
    parser.add_argument(
        "--splits",
        type=int,
        choices=range(1, MAX_SPLITS + 1),
        default=1,
        help="tiles along the image's longer side: 1 is quick (default), 4 sees the most detail",
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--weights",
        type=Path,
        metavar="FOLDER",
        help="holds model.safetensors and tokenizer.json (default: download them)",
    )
    source.add_argument(
        "--random-weights", action="store_true", help="no download, and a meaningless answer"
    )
    return parser.parse_args(argv)


def answer(config: Config, args: argparse.Namespace) -> str:
    image = load_image(args.image)
    args.question.encode()  # raises if the terminal sent bytes that are not UTF-8
    meanings = spellings(args.choices)
    grammar = jk.Grammar.from_choices(list(meanings))
    max_tokens = max(len(text.encode()) for text in meanings) + 1  # byte by byte, then the stop

    if args.random_weights:
        tokenizer, weights = byte_tokenizer(), random_weights(config, args.dtype)
    else:
        folder = args.weights or download()
        tokenizer, weights = load_tokenizer(folder), load_weights(config, folder, args.dtype)

    question = with_options(args.question, args.choices)
    prompt = build_prompt(config, tokenizer, image, question, args.splits)
    return meanings[generate(config, weights, tokenizer, prompt, grammar, max_tokens)]


def main(config: Config, argv: Sequence[str]) -> None:
    try:
        print(answer(config, parse_arguments(argv)))
    except (OSError, SafetensorError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(Config(), sys.argv[1:])
