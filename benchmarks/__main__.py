"""Runs the benchmarks, and writes results.json, results.md and results.png."""

import argparse
import importlib
import importlib.util
import multiprocessing
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import results

FILES = {
    "schemas": "schemas.jsonl.gz",
    "tokenizer": "qwen.tokenizer.json.gz",
    "gbnf_grammars": "grammars.jsonl.gz",
    "lark_grammars": "lark.jsonl.gz",
}
SCHEMAS = ("schemas", "tokenizer")


class Section(NamedTuple):
    module: str
    function: str = "main"
    needs: tuple[str, ...] = ()  # the packages and FILES without which it cannot run
    takes: tuple[str, ...] = ()  # the FILES that it uses if they are there
    by_default: bool = True


SECTIONS = {
    "norms.forward": Section("norms", "forward"),
    "norms.backward": Section("norms", "backward"),
    "norms.backward_f32": Section("norms", "backward_f32"),
    "norms.odd_rows": Section("norms", "odd_rows"),
    "norms.decoding": Section("norms", "decoding"),
    "group_norms.large": Section("group_norms", "large"),
    "group_norms.unet": Section("group_norms", "unet"),
    "vae_decoder": Section("vae_decoder"),
    "norm_rope": Section("norm_rope"),
    "losses.logits": Section("losses", "of_logits", needs=("optax",)),
    "losses.linear": Section("losses", "of_hidden_states", needs=("optax",)),
    "decoder.batch_1": Section("decoder", "batch_1", takes=("tokenizer",)),
    "decoder.batch_32": Section("decoder", "batch_32", takes=("tokenizer",)),
    "generation": Section("generation", needs=("tokenizer", "tokenizers")),
    "streams": Section("streams"),
    "comparison": Section("comparison"),
    "scaling": Section("scaling"),
    "sampling.rows": Section("sampling", "by_distribution"),
    "sampling.peers": Section("sampling", "against_plain_jax"),
    "sampling.penalties": Section("penalties", "main"),
    "sampling.flashinfer": Section("sampling", "against_flashinfer", needs=("flashinfer",)),
    "top_k.peers": Section("top_k", "against_plain_jax"),
    "top_k.rows": Section("top_k", "by_distribution"),
    "top_k.flashinfer": Section("top_k", "against_flashinfer", needs=("flashinfer",)),
    "drafts": Section("drafts"),
    "grammar_steps": Section("grammar_steps", needs=(*SCHEMAS, "tokenizers")),
    "grammar_steps.ratios": Section(
        "grammar_steps", "ratios", needs=(*SCHEMAS, "gbnf_grammars", "tokenizers")
    ),
    "tool_compile": Section("tool_compile", takes=("schemas",)),
    "tool_masks": Section("tool_masks", needs=(*SCHEMAS, "tokenizers", "xgrammar")),
    "norm_model": Section("norm_model", needs=("flax", "optax")),
    "norm_qwen3": Section("norm_qwen3", needs=("optax",)),
    # These five keep one CPU core busy for minutes.
    "grammar_budgets": Section("grammar_budgets", needs=(*SCHEMAS, "tokenizers"), by_default=False),
    "grammar_answers": Section(
        "grammar_answers", needs=("tokenizers", "llguidance", "huggingface_hub"), by_default=False
    ),
    "grammar_coverage": Section(
        "grammar_coverage", needs=(*SCHEMAS, "tokenizers"), by_default=False
    ),
    "grammar_validity": Section(
        "grammar_validity",
        needs=(*SCHEMAS, "tokenizers", "jsonschema", "regress"),
        by_default=False,
    ),
    "grammar_notations": Section(
        "grammar_notations",
        needs=("gbnf_grammars", "lark_grammars", "tokenizer", "tokenizers", "lark"),
        by_default=False,
    ),
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        help=f"of {', '.join(SECTIONS)}; a name before a dot stands for all its parts. "
        "By default, all but the last five",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/benchmarks"),
        help="by default %(default)s. Other sections' results in it are kept",
    )
    parser.add_argument("--data", type=Path, help=f"a folder with {', '.join(FILES.values())}")
    parser.add_argument(
        "--load",
        type=Path,
        nargs="+",
        default=[],
        metavar="JSON",
        help="merge saved results into --out and redraw, running only the sections that are named",
    )
    args = parser.parse_args()
    for path in [*args.load, *filter(None, [args.data])]:
        if not path.exists():
            parser.error(f"{path} does not exist")
    chosen = []
    for word in args.sections:
        names = [name for name, section in SECTIONS.items() if word in (name, section.module)]
        chosen += names or parser.error(f"no section is named {word}")
    if not chosen and not args.load:
        chosen = [name for name, section in SECTIONS.items() if section.by_default]
    args.named, args.sections = args.sections, list(dict.fromkeys(chosen))
    return args


def _lacking(section: Section, files: dict[str, Path]) -> list[str]:
    return [
        f"{FILES[need]} in --data" if need in FILES else need
        for need in section.needs
        if not (need in files if need in FILES else importlib.util.find_spec(need))
    ]


def _run(name: str, files: dict[str, Path], out: Path) -> None:
    """Saves what the section measured, even if it fails part of the way."""
    from benchmarks.table import Table

    section = SECTIONS[name]
    given = {key: files[key] for key in section.needs + section.takes if key in files}
    try:
        module = importlib.import_module(f"benchmarks.{section.module}")
        getattr(module, section.function)(**given)
    finally:
        if records := Table.records():
            results.add(out, {name: records})


def _run_in_processes(names: list[str], files: dict[str, Path], out: Path) -> list[str]:
    """Returns the sections that failed.

    Each gets a process, so that its crash, or a profiler that it leaves attached, touches no other,
    and its times do not depend on what ran before. Forking is safe because this process never
    imports JAX.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for PyTorch
    failed = []
    for number, name in enumerate(names, 1):
        print(f"\n[{number}/{len(names)}] {name}", flush=True)
        start = time.perf_counter()
        process = multiprocessing.get_context("fork").Process(target=_run, args=(name, files, out))
        process.start()
        process.join()
        print(f"\n{name} took {time.perf_counter() - start:.0f} s", flush=True)
        if process.exitcode:
            failed.append(name)
    return failed


def main() -> None:
    args = _arguments()
    files = {key: args.data / name for key, name in FILES.items() if args.data}
    files = {key: path for key, path in files.items() if path.exists()}
    names, failed = [], []
    for name in args.sections:
        if lacking := _lacking(SECTIONS[name], files):
            print(f"Skipping {name}, which needs {' and '.join(lacking)}")
            failed += [name] * (name in args.named)
        else:
            names.append(name)

    results.add(args.out, {k: v for path in args.load for k, v in results.load(path).items()})
    failed += _run_in_processes(names, files, args.out)
    if importlib.util.find_spec("matplotlib"):
        from benchmarks import plot

        plot.draw(results.load(args.out), args.out / "results.png")
    else:
        print("\nThe plot needs matplotlib: install it, and redraw with --load")
    print(f"\nThe results are in {args.out}")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
