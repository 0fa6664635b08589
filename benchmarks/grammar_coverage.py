"""How many real schemas are judged rightly, and how long they take to reach the device."""

import argparse
import collections
import time
from pathlib import Path

import jax
import numpy as np
from grammar_data import examples, tokenizer_at, vocabulary_of
from timing import Table

import jaxkern as jk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every n-th schema")
    parser.add_argument("--verbose", action="store_true", help="name each schema that fails")
    args = parser.parse_args()

    tokenizer = tokenizer_at(args.tokenizer)
    start = time.perf_counter()
    vocab = vocabulary_of(tokenizer)
    print(f"Vocabulary of {vocab.size:,} tokens: {time.perf_counter() - start:.2f} s")

    usual, large = (jk.Guide(vocab, [None], capacity=c).replace(0, None) for c in (None, 32 << 20))
    outcomes: collections.Counter[str] = collections.Counter()
    milliseconds: dict[bool, list[float]] = {True: [], False: []}
    too_large = 0
    for extra_properties, times in milliseconds.items():
        for example in examples(args.schemas, args.every):
            start = time.perf_counter()
            try:
                grammar = jk.Grammar.from_json_schema(
                    example.schema, extra_properties=extra_properties
                )
            except jk.GrammarError as error:
                outcome, detail = "Refused", str(error)
            else:
                try:
                    jax.block_until_ready(usual.replace(0, grammar))
                except jk.GrammarError:
                    too_large += extra_properties
                    jax.block_until_ready(large.replace(0, grammar))
                times.append(1e3 * (time.perf_counter() - start))
                wrong = {valid: t for t, valid in example.instances if grammar.matches(t) != valid}
                outcome, detail = "Passed", ""
                if False in wrong:
                    outcome, detail = "Accepted an invalid instance", wrong[False]
                elif wrong:
                    outcome, detail = "Rejected a valid instance", wrong[True]
            if extra_properties:
                outcomes[outcome] += 1
                if args.verbose and detail:
                    print(f"{example.name}: {outcome}: {detail[:200]}")

    table = Table("Coverage, with extra_properties=True", "Outcome", "Schemas", "%")
    for outcome in (
        "Passed",
        "Rejected a valid instance",
        "Refused",
        "Accepted an invalid instance",
    ):
        table.row(outcome, str(outcomes[outcome]), 100 * outcomes[outcome] / outcomes.total())
    table.row(
        "Larger than the default capacity", str(too_large), 100 * too_large / outcomes.total()
    )
    table = Table("Schema to device tables, ms", "extra_properties", "p50", "p90", "p99", "max")
    for extra_properties, times in milliseconds.items():
        table.row(str(extra_properties), *np.percentile(times, [50, 90, 99, 100]))


if __name__ == "__main__":
    main()
