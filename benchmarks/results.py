"""A folder of results: `results.json`, and the tables and the plot that are drawn from it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

Cell = str | float


class Record(TypedDict):
    """One table, with its figures unrounded."""

    title: str
    machine: str
    columns: list[str]
    rows: list[list[Cell]]


Results = dict[str, list[Record]]
"""The tables of each section."""


def load(path: Path) -> Results:
    """Reads a `results.json`, or the one in a folder."""
    return json.loads((path / "results.json" if path.is_dir() else path).read_text("utf-8"))


def add(folder: Path, sections: Results) -> None:
    """Writes the JSON and the tables. Sections already in the folder stay, unless given anew."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "results.json"
    results = (load(path) if path.exists() else {}) | sections
    path.write_text(json.dumps(results, indent=1) + "\n")
    lines = ["# Benchmarks"]
    for name, records in results.items():
        lines += ["", f"## {name}"]
        for record in records:
            lines += [heading(record), *map(line, record["rows"])]
    (folder / "results.md").write_text("\n".join(lines) + "\n", "utf-8")


def heading(record: Record) -> str:
    names, rule = line(record["columns"]), line("---" for _ in record["columns"])
    return f"\n{record['title']} ({record['machine']})\n\n{names}\n{rule}"


def line(cells: Iterable[Cell]) -> str:
    texts = [cell if isinstance(cell, str) else figure(cell) for cell in cells]
    return f"| {' | '.join(texts)} |"


def ratio(value: float) -> str:
    return f"{figure(value)}\N{MULTIPLICATION SIGN}"


def figure(value: float) -> str:
    """To about three significant digits."""
    return f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
