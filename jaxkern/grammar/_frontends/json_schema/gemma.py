"""Gemma 4's syntax for values: JSON with bare keys, and raw strings between quote markers.

{city:<|"|>Paris<|"|>,days:[1,2]}
"""

import re
from collections.abc import Sequence

from jaxkern.grammar._frontends import regex
from jaxkern.grammar._frontends.json_schema.raw_strings import RawStringWriter
from jaxkern.grammar._frontends.json_schema.shapes import NULL, Literal, Object, Shape, String
from jaxkern.grammar._limits import cached

QUOTE = '<|"|>'
SCALAR = r"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?|true|false|null|None"
SPACE = r"[ \t\n\r]*+"
# A bare key runs to the first colon that a value follows, so `xml:lang` is one key.
BARE_KEY = re.compile(
    rf"([^ \t\n\r}}<].*?)(?<![ \t\n\r]){SPACE}:{SPACE}"
    rf"(?={re.escape(QUOTE)}|[{{\[]|(?:{SCALAR}){SPACE}[,}}])",
    re.DOTALL,
)
_WORD = r'[^\x00-\x20:,{}\[\]<>"]+'
_UNDECLARED_KEY = f"{_WORD}( {_WORD})*"
_language = cached(regex.full_match)


class GemmaWriter(RawStringWriter):
    delimiter = QUOTE
    is_json = False

    def one_of(self, shapes: Sequence[Shape], source: int, target: int) -> None:
        # The template's first release writes null as Python does.
        super().one_of([*shapes, Literal(b"None")] if NULL in shapes else shapes, source, target)

    def string(self, shape: String) -> int:
        rule, opened, ends = self.raw_string(shape, self.raw_texts)
        self.quote([rule.start], opened)
        self.quote(ends, rule.end)
        return rule.start

    def quote(self, sources: list[int], target: int) -> None:
        self.literal(QUOTE, sources, target)
        for source in sources:
            self.nfa.add_edge(source, self.nfa.symbol_of(QUOTE), target)

    def key_orders(self, shape: Object) -> list[list[str]]:
        """The template sorts keys, without regard to case."""
        orders = super().key_orders(shape)
        if self.any_order and all(len(names) <= self.any_order.keys_in_states for names in orders):
            return orders
        by_name = [sorted(names, key=str.lower) for names in orders]
        return orders if by_name == orders else orders + by_name

    def key(self, keys: String, source: int, target: int) -> None:
        if keys.values is None or _reads_back_bare(keys.values[0]):
            self.bare(keys, _language(_UNDECLARED_KEY), source, target)
        else:
            super().key(keys, source, target)


def _reads_back_bare(key: str) -> bool:
    found = BARE_KEY.match(f"{key}:0}}")
    return found is not None and found[1] == key
