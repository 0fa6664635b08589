"""How many real schemas accept just their valid instances, and how long they take to compile."""

import collections
import time
from pathlib import Path

import jax
import numpy as np

import jaxkern as jk
from benchmarks.grammar_data import examples, tokenizer_at, vocabulary_of
from benchmarks.table import Table


def main(schemas: Path, tokenizer: Path) -> None:
    """Also prints the name and the error of each schema that does not pass."""
    encoder = tokenizer_at(tokenizer)
    start = time.perf_counter()
    vocab = vocabulary_of(encoder)
    print(f"Vocabulary of {vocab.size:,} tokens: {time.perf_counter() - start:.2f} s")

    usual, large = (jk.Guide(vocab, [None], capacity=c).replace(0, None) for c in (None, 32 << 20))
    outcomes: collections.Counter[str] = collections.Counter()
    milliseconds: dict[bool, list[float]] = {True: [], False: []}
    too_large = 0
    for extra_properties, times in milliseconds.items():
        for example in examples(schemas):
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
                if detail:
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
    _replace_by_slots(vocab)


def _replace_by_slots(vocab: jk.Vocabulary) -> None:
    grammar = jk.Grammar.from_choices(["yes", "no"])
    table = Table("replace, ms", "donate", "1 slot", "1,000 slots", "Ratio")
    for donate in (False, True):
        medians = []
        for slots in (1, 1000):
            guide, times = jk.Guide(vocab, [None] * slots), []
            for _ in range(25):
                start = time.perf_counter()
                guide = jax.block_until_ready(guide.replace(0, grammar, donate=donate))
                times.append(1e3 * (time.perf_counter() - start))
            medians.append(float(np.median(times)))
        table.row(str(donate), *medians, medians[1] / medians[0])
