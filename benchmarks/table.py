"""How the benchmarks report what they find."""

from typing import ClassVar

import jax

from benchmarks import results


class Table:
    """A Markdown table that prints each row as it is measured, and keeps a record of it."""

    _records: ClassVar[list[results.Record]] = []

    def __init__(self, title: str, *columns: str) -> None:
        machine = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
        self._record = results.Record(title=title, machine=machine, columns=[*columns], rows=[])
        self._records.append(self._record)
        print(results.heading(self._record), flush=True)

    def row(self, *cells: results.Cell) -> None:
        self._record["rows"].append([c if isinstance(c, str) else float(c) for c in cells])
        print(results.line(cells), flush=True)

    @classmethod
    def records(cls) -> list[results.Record]:
        """The tables that were given rows in this process."""
        return [record for record in cls._records if record["rows"]]
