"""How long many tools, and many schemas in one choice, take to compile."""

import functools
import itertools
import operator
import time
from collections.abc import Callable
from pathlib import Path

import jaxkern as jk
from benchmarks.table import Table
from benchmarks.tool_data import STYLES, made_up_tools, real_tools

TOOLS, SCHEMAS, REPEATS = 100, 50, 3


def measured(build: Callable[[], jk.Grammar]) -> tuple[float, float]:
    """The seconds of processor time that the slowest of a few builds took, and the table's MiB."""
    seconds = []
    for _ in range(REPEATS):
        start = time.process_time()
        grammar = build()
        seconds.append(time.process_time() - start)
    return max(seconds), grammar._automaton.table.nbytes / 2**20


def main(schemas: Path | None = None) -> None:
    sets = {"Five arguments each": made_up_tools(TOOLS)}
    if schemas:
        sets["Real"] = [tool for tool, _ in itertools.islice(real_tools(schemas), TOOLS)]
    title = f"{TOOLS} tools, with reasoning and parallel calls"
    table = Table(title, "Tools", "Style", "Seconds", "Table, MiB")
    for (kind, definitions), style in itertools.product(sets.items(), STYLES):
        tools = jk.Tools(definitions, style=style)
        table.row(kind, style, *measured(functools.partial(tools.grammar, reasoning=True)))

    table = Table(f"A choice of {SCHEMAS} schemas", "Schemas", "Built by", "Seconds", "Table, MiB")
    for kind, definitions in sets.items():
        parts = [jk.Grammar.from_json_schema(tool["parameters"]) for tool in definitions[:SCHEMAS]]
        table.row(kind, "one_of", *measured(functools.partial(jk.Grammar.one_of, parts)))
        table.row(kind, "Folded `or`", *measured(functools.partial(folded, parts)))


def folded(parts: list[jk.Grammar]) -> jk.Grammar:
    grammar = functools.reduce(operator.or_, parts)
    grammar.matches("")  # so that no work is left for later
    return grammar
