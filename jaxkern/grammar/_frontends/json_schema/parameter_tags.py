"""Qwen3-Coder's syntax for arguments: a tag for each, which holds a raw string or else JSON.

<parameter=city>
Paris
</parameter>
<parameter=days>
[1, 2]
</parameter>
"""

from collections.abc import Iterable
from typing import Any

from jaxkern.grammar._frontends import regex
from jaxkern.grammar._frontends.json_schema.elements import States
from jaxkern.grammar._frontends.json_schema.raw_strings import RawStringWriter
from jaxkern.grammar._frontends.json_schema.shapes import (
    FALSE,
    NULL,
    TRUE,
    Array,
    Literal,
    Object,
    Shape,
    String,
)
from jaxkern.grammar._frontends.json_schema.terms import ANYTHING, Term
from jaxkern.grammar._limits import UnenforceableError, cached, located, shown, spend
from jaxkern.grammar._regular import charset
from jaxkern.grammar._regular.charset import EVERY
from jaxkern.grammar._regular.languages import ANY_TEXT, Language

OPEN, CLOSE = "<parameter=", "</parameter>"
# The template writes a value that stands alone with Python's `str`.
_AS_IN_PYTHON: dict[Shape, Shape] = {
    NULL: Literal(b"None"),
    TRUE: Literal(b"True"),
    FALSE: Literal(b"False"),
}
_UNDECLARED_KEY = r"[^\x00-\x1f<>]+"
_language = cached(regex.full_match)


class ParameterWriter(RawStringWriter):
    """As the chat template does, with a line feed after each tag and after each value."""

    delimiter = f"\n{CLOSE}"
    paddings: tuple[str, ...] = ("\n",)  # What may stand on both sides of a value.

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.objects: list[Object] = []
        # A parameter's rule runs from the `>` of its opening tag to that of its closing one.
        self.tag_rules: dict[object, int] = {}

    def root(self, term: Term, source: int, target: int) -> None:
        self.objects = [s for s in self.solver.shapes_of(term) if isinstance(s, Object)]
        for shape in self.objects:
            for names in self.key_orders(shape):
                self.parameters(shape, names, source, target)

    def parameters(self, shape: Object, names: list[str], source: int, target: int) -> None:
        has_extras = self.undeclared(shape)
        if shape.most and (has_extras or shape.most < len(names)):
            raise UnenforceableError("#/maxProperties cannot be enforced on parameter tags")
        start, may_close, write_next = self.members(shape, names, self.parameter)
        ended: States[Any] = States(self.nfa)
        self.nfa.add_epsilon(source, ended[start])
        for key, state in ended.visit():
            if may_close(key):
                self.nfa.add_epsilon(state, target)
            if shape.most != 0:
                write_next(key, state, ended)

    def parameter(self, keys: String, term: Term, source: int, target: int) -> None:
        if keys.values and ">\n" in keys.values[0]:
            raise UnenforceableError(f"a tag cannot hold the name {shown(keys.values[0])}")
        opened, named, closed = (self.nfa.add_state() for _ in range(3))
        self.literal(OPEN, [source], opened)
        self.bare(keys, _language(_UNDECLARED_KEY), opened, named)
        with located(self.place):
            shapes = self.solver.shapes_of(term)
            others = tuple(shape for shape in shapes if not isinstance(shape, String))
            strings = [shape for shape in shapes if isinstance(shape, String)]
            brackets = self.brackets(keys, term) if strings else ""
            for padding in self.paddings:
                rules = [self.string_tag(shape, padding, brackets) for shape in strings]
                for rule in [*rules, *([self.json_tag(others, padding)] if others else [])]:
                    self.nfa.add_call(named, rule, closed)
        self.after_parameter(closed, target)

    def after_parameter(self, source: int, target: int) -> None:
        self.nfa.add_bytes(source, b"\n", target)

    def brackets(self, keys: String, term: Term) -> str:
        """Those that may open JSON in this parameter, and so may not start a raw string there."""
        terms: Iterable[Term] = [term]
        if len(self.objects) > 1 and keys.values:
            name = keys.values[0]
            offering = [s for s in self.objects if name in s.named or not self.is_closed(s)]
            terms = [shape.member(name) for shape in offering]
            spend(len(self.objects))
        elif len(self.objects) > 1:
            terms = [ANYTHING]
        kinds = {type(shape) for each in terms for shape in self.solver.shapes_of(each)}
        return "[" * (Array in kinds) + "{" * (Object in kinds)

    def string_tag(self, shape: String, padding: str, brackets: str) -> int:
        key = (shape, padding, brackets)
        if key not in self.tag_rules:
            within = self.raw_texts & _not_starting_with(brackets if padding else f"{brackets}\n")
            rule, opened, ends = self.raw_string(shape, within)
            self.nfa.add_bytes(rule.start, f">{padding}".encode(), opened)
            self.literal(padding + CLOSE, ends, rule.end)
            self.tag_rules[key] = rule.start
        return self.tag_rules[key]

    def json_tag(self, shapes: tuple[Shape, ...], padding: str) -> int:
        key = (shapes, padding)
        if key not in self.tag_rules:
            rule, opened, end = self.nfa.add_rule(), self.nfa.add_state(), self.nfa.add_state()
            self.nfa.add_bytes(rule.start, f">{padding}".encode(), opened)
            in_python = [spelled for shape, spelled in _AS_IN_PYTHON.items() if shape in shapes]
            self.one_of([*shapes, *in_python], opened, end)
            self.literal(padding + CLOSE, [end], rule.end)
            self.tag_rules[key] = rule.start
        return self.tag_rules[key]


class LooseParameterWriter(ParameterWriter):
    """As XGrammar's `qwen_xml`, in which the line feeds may be left out."""

    delimiter = CLOSE
    paddings = ("\n", "")

    def after_parameter(self, source: int, target: int) -> None:
        super().after_parameter(source, target)
        self.nfa.add_epsilon(source, target)


def _not_starting_with(characters: str) -> Language:
    if not characters:
        return ANY_TEXT
    return Language([[(~charset.of(characters), 1)], [(EVERY, 1)]], [True, True])
