"""Writes a tool's arguments in a way that keeps the table of many tools small.

A number cannot be a rule, since no byte of its own ends it, so `Writer` repeats its states for each
member. The outermost object needs no frame, though. Each of its values can then be a rule that runs
from the colon to the comma or the closing brace, and all the arguments of one type share it:

    {"width": 1.5, "height": 2}
            ^^^^^^         ^^^^
"""

from typing import Any

from jaxkern.grammar._frontends.json_schema.elements import States
from jaxkern.grammar._frontends.json_schema.gemma import GemmaWriter
from jaxkern.grammar._frontends.json_schema.shapes import Object, String
from jaxkern.grammar._frontends.json_schema.terms import Term, place_of
from jaxkern.grammar._frontends.json_schema.writer import Writer
from jaxkern.grammar._limits import located


class ArgumentWriter(Writer):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.value_rules: dict[object, int] = {}

    def root(self, term: Term, source: int, target: int) -> None:
        shapes = self.solver.shapes_of(term)
        if self.any_order:
            self.unions.note(shapes, self.any_order)
        objects = [s for s in shapes if isinstance(s, Object) and not self.needs_frame(s)]
        if len(objects) < len(shapes):
            super().root(term, source, target)
            return
        self.move_to("#")
        with located(self.place):
            for shape in objects:
                for names in self.key_orders(shape):
                    self.arguments(shape, names, source, target)

    def needs_frame(self, shape: Object) -> bool:
        """`maxProperties` is counted in the object's frame, and a set of keys lies there too."""
        return shape.most is not None or any(self.has_set(shape, n) for n in self.key_orders(shape))

    def arguments(self, shape: Object, names: list[str], source: int, target: int) -> None:
        nfa = self.nfa
        values: list[tuple[int, Term, int]] = []

        def write_key(keys: String, term: Term, before: int, after_comma: int) -> None:
            keyed = nfa.add_state()
            self.key(keys, before, keyed)
            values.append((self.after_whitespace(keyed), term, after_comma))

        start, may_close, write_next = self.members(shape, names, write_key)
        opened = self.after_punctuation(source, "{")
        if may_close(start):
            nfa.add_bytes(opened, b"}", target)
        after_commas: States[Any] = States(nfa)
        write_next(start, opened, after_commas)
        closing, continuing = set(), set()
        for key, state in after_commas.visit():
            write_next(key, self.after_whitespace(state), after_commas)
            if may_close(key):
                closing.add(state)
            if key.position < len(names) or not self.is_closed(shape):
                continuing.add(state)
        for keyed, term, after_comma in values:
            if after_comma in closing:
                nfa.add_call(keyed, self.value_rule(term, b"}"), target)
            if after_comma in continuing:
                nfa.add_call(keyed, self.value_rule(term, b","), after_comma)

    def value_rule(self, term: Term, last: bytes) -> int:
        with located(place_of(term) or self.place):
            key = (tuple(self.solver.shapes_of(term)), self.solver.document.draft, last)
        if key not in self.value_rules:
            rule, end = self.nfa.add_rule(), self.nfa.add_state()
            self.value(term, self.after_punctuation(rule.start, ":"), end)
            self.nfa.add_bytes(self.after_whitespace(end), last, rule.end)
            self.value_rules[key] = rule.start
        return self.value_rules[key]


class GemmaArgumentWriter(ArgumentWriter, GemmaWriter):
    def needs_frame(self, shape: Object) -> bool:
        """After `xml`, a colon could start a value's rule or continue the key `xml:lang`."""
        return super().needs_frame(shape) or any(":" in name for name in shape.named)
