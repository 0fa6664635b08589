"""Real grammars with texts that they accept, compiled on every core.

The workers import this module, so it must not start one of JAX's back ends.
"""

import json
import multiprocessing
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import jaxkern as jk
from benchmarks.grammar_data import Example, examples, read_text
from benchmarks.tool_data import STYLES, real_tools, written

TOOLS, TOOLS_A_GRAMMAR = 80, 20
Case = tuple[str, jk.Grammar, str]  # A group's name, a grammar, and a text of it.


def workers() -> Executor:
    """Compiling a grammar holds the GIL, and a process that uses JAX cannot be forked."""
    return ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))


def of_schemas(pool: Executor, schemas: Path, every: int, **options: Any) -> Iterator[Case]:
    """The first valid instance that each schema's grammar accepts."""
    return _started(pool, _of_schema, examples(schemas, every), repeat(options))


def of_tools(pool: Executor, schemas: Path) -> Iterator[Case]:
    """Real calls in every style, alone and then with the descriptions in their schemas as text."""
    tools = list(real_tools(schemas))[:TOOLS]
    sets = [tools[at : at + TOOLS_A_GRAMMAR] for at in range(0, len(tools), TOOLS_A_GRAMMAR)]
    return chain(*[_started(pool, _of_tools, sets, repeat(style)) for style in STYLES])


def of_gbnf(pool: Executor, grammars: Path) -> Iterator[Case]:
    """The valid texts of each grammar, which is a group of its own."""
    return _started(pool, _of_gbnf, map(json.loads, read_text(grammars).strip().split("\n")))


def _started(
    pool: Executor, function: Callable[..., list[Case]], *arguments: Iterable[Any]
) -> Iterator[Case]:
    """Returns at once. Reading the result waits for the workers."""
    return chain.from_iterable(pool.map(function, *arguments))


def _of_schema(example: Example, options: dict[str, Any]) -> list[Case]:
    warnings.filterwarnings("ignore", ".*declared order")
    try:
        grammar = jk.Grammar.from_json_schema(example.schema, **options)
    except jk.GrammarError:
        return []
    texts = [text for text, is_valid in example.instances if is_valid and grammar.matches(text)]
    return [("Schemas", grammar, text) for text in texts[:1]]


def _of_tools(tools: list[tuple[Any, jk.ToolCall]], style: str) -> list[Case]:
    grammar = jk.Tools([tool for tool, _ in tools], style=style).grammar(reasoning=True)
    cases = []
    for tool, call in tools:
        prose = ". ".join(re.findall(r'"description": "([^"]*)"', json.dumps(tool)))
        if grammar.matches(alone := written(style, jk.Reply("", "", [call]))):
            with_text = written(style, jk.Reply(prose, prose, [call]))
            cases.append(("Tool calls", grammar, alone))
            cases.append(("Reasoning, text and tool calls", grammar, with_text))
    return cases


def _of_gbnf(row: dict[str, Any]) -> list[Case]:
    try:
        grammar = jk.Grammar.from_gbnf(row["grammar"])
    except jk.GrammarError as error:
        print(f"{row['id']} is left out: {error}")
        return []
    return [(row["id"], grammar, text) for text in row["valid"] if grammar.matches(text)]
