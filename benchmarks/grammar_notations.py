"""How many public GBNF and Lark grammars compile, and whether they accept just the valid texts.

The judges are the tests' oracles: an Earley recogniser for GBNF, and Lark's own parser.
"""

import collections
import json
import random
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jaxkern as jk
from benchmarks.grammar_data import read_text, tokenizer_at, vocabulary_of
from benchmarks.table import Table
from tests.support.fuzz.context_free import edited, generated
from tests.support.fuzz.texts import random_texts
from tests.support.oracles import gbnf, lark

DERIVATIONS = 60
TOTALS = [
    "Passed",
    "Unrolled",
    "Valid texts",
    "Valid texts refused",
    "Invalid texts",
    "Generated texts",
    "Invalid texts accepted or generated",
]


def main(gbnf_grammars: Path, lark_grammars: Path, tokenizer: Path) -> None:
    """Also prints each refusal, each warning, and the shortest text that is judged wrongly."""
    vocab = vocabulary_of(tokenizer_at(tokenizer))
    guide = jk.Guide(vocab, [None], capacity=64 << 20)
    totals = {}
    for notation, path, build, oracle_of in [
        ("GBNF", gbnf_grammars, jk.Grammar.from_gbnf, gbnf.Oracle),
        ("Lark", lark_grammars, jk.Grammar.from_lark, lark.Oracle),
    ]:
        totals[notation] = total = collections.Counter[str]()
        columns = ["Passed", "Unrolled", "Valid texts", "Valid texts refused"]
        table = Table(f"{notation} grammars", "Grammar", "Compile, ms", "Table, KiB", *columns)
        for line in read_text(path).strip().split("\n"):
            row = json.loads(line)
            name = "/".join(row["id"].split("/")[-2:])
            total["Grammars"] += 1
            try:
                grammar, seconds, unrolled = _compiled(build, row["grammar"])
            except jk.GrammarError as error:
                print(f"{name}: {error}")
                continue
            counts = _judged(row, grammar, oracle_of(row["grammar"]), guide, vocab)
            counts["Unrolled"] = unrolled
            total.update(counts)
            size = grammar._automaton.table.nbytes / 1024
            table.row(name, 1e3 * seconds, size, *(str(counts[column]) for column in columns))

    table = Table("GBNF and Lark", "", *totals)
    for measure in ("Grammars", *TOTALS):
        table.row(measure, *(str(total[measure]) for total in totals.values()))


def _compiled(build: Callable[[str], jk.Grammar], text: str) -> tuple[jk.Grammar, float, int]:
    """The grammar, its processor time, and 1 if the compiler warned that it drops texts."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        start = time.process_time()
        grammar = build(text)
        seconds = time.process_time() - start
    for warning in caught:
        print(warning.message)
    return grammar, seconds, int(bool(caught))


def _judged(
    row: dict[str, Any], grammar: jk.Grammar, oracle: Any, guide: jk.Guide, vocab: jk.Vocabulary
) -> dict[str, int]:
    """A grammar passes if it judges rightly the row's own texts, or else the oracle's."""
    rng = random.Random(0)
    guide = guide.replace(0, grammar)
    written = random_texts(rng, grammar, range(0, 60, 2))
    written += [text for _ in range(3) for text in generated(rng, guide, vocab)]
    derived = [oracle.propose(rng, choices) for choices in range(DERIVATIONS)]
    derived += [edited(rng, text) for text in derived]
    labels = {text: oracle.accepts(text) for text in [*written, *derived]}
    given = dict.fromkeys(row.get("valid", []), True) | dict.fromkeys(row.get("invalid", []), False)
    labels |= given

    wrong = {text for text, valid in labels.items() if grammar.matches(text) != valid}
    refused = {text for text in wrong if labels[text]}
    invalid = (wrong - refused) | {text for text in written if not labels[text]}
    for fault, texts in [("refused", refused), ("let through", invalid)]:
        if texts:
            print(f"{row['id']} {fault} {min(texts, key=len)!r}")
    return {
        "Passed": int(not invalid and wrong.isdisjoint(given or labels)),
        "Valid texts": sum(labels.values()),
        "Valid texts refused": len(refused),
        "Invalid texts": len(labels) - sum(labels.values()),
        "Generated texts": len(written),
        "Invalid texts accepted or generated": len(invalid),
    }
