"""Writes shapes into an NFA: a rule for each string, array and object, and the rest inline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from jaxkern.grammar._frontends.json_schema import arrays, numbers
from jaxkern.grammar._frontends.json_schema.elements import (
    MAX_UNROLLED_MINIMUM,
    Elements,
    Key,
    States,
    meeting,
    subsets,
)
from jaxkern.grammar._frontends.json_schema.key_order import (
    FEW_KEYS,
    AnyOrder,
    check_steps_for,
    declared_order_warning,
)
from jaxkern.grammar._frontends.json_schema.shapes import (
    Array,
    Literal,
    Number,
    Object,
    Shape,
    String,
    weight,
)
from jaxkern.grammar._frontends.json_schema.solver import Solver
from jaxkern.grammar._frontends.json_schema.terms import ANYTHING, Term, conjoin, place_of
from jaxkern.grammar._frontends.json_schema.unions import Unions
from jaxkern.grammar._limits import located, spend
from jaxkern.grammar._nfa import NFA, UNBOUNDED, Minimum, Rule
from jaxkern.grammar._passes.encode import UNESCAPED_ASCII, Encoder
from jaxkern.grammar._regular import languages
from jaxkern.grammar._regular.charset import CharSet
from jaxkern.grammar._regular.languages import ANY_TEXT, Language
from jaxkern.grammar._table import SET_BITS

# Where a counter would be inexact, a `maxLength` of up to this is counted in states instead.
_MAX_UNROLLED_LENGTH = 256

# Writes a member, given its keys and its value, from one state to another.
WriteMember: TypeAlias = Callable[[String, Term, int, int], None]
# A kind of member that is not named: its keys, its values, and the `contains` that it meets.
_Undeclared: TypeAlias = tuple[Language, Term, frozenset[int]]


class _Members(NamedTuple):
    """How far an object has come."""

    position: int  # Named keys before this one are past.
    missing: int  # How many more keys `minProperties` needs.
    unmet: frozenset[int]  # The indices of `Object.contains` that no member has met yet.
    extras: bool  # Whether an undeclared key may come next.
    seen: int = 0  # In any order, a bit for each named key so far. `position` is then how many.


def texts_and_bound(
    shape: String, within: Language, one_byte: CharSet
) -> tuple[Language, int | None]:
    """The shape's texts that lie `within` a language, and the length to which to count them."""
    language = shape.sure if shape.values is None else languages.one_of(shape.values)
    language &= within
    # A guard leaves room for the completion that has the fewest bytes. That has the fewest
    # characters too, unless some character can only be written in several bytes.
    uneven = (not chars & one_byte for moves in language.moves for chars, _ in moves)
    longest, unrolled = shape.longest, None
    if longest is not None and longest <= _MAX_UNROLLED_LENGTH and any(uneven):
        longest, unrolled = None, longest
    return language & languages.of_length(shape.shortest, unrolled), longest


def _byte(character: str) -> int:
    return 1 << ord(character)


class Writer:
    """Writes JSON. The schemas that one writer is given share their common rules."""

    solver: Solver  # Of the schema that is being written.
    any_order: AnyOrder | None = None  # None for the declared order.
    is_json = True  # Sets are written in JSON's syntax only.

    def __init__(self, whitespace: Language, extra_properties: bool) -> None:
        self.whitespace, self.extra_properties = whitespace, extra_properties
        self.nfa = NFA()
        self.plain = Encoder(self.nfa, escapes=False)
        self.quoted = Encoder(self.nfa, escapes=True)
        self.rules: dict[Shape, int] = {}
        self.unwritten: list[tuple[Array | Object, Rule, str]] = []
        self.place = "#"  # Of the subschema that is being written.
        self.unions = Unions(self)
        self._undeclared: dict[Object, list[_Undeclared]] = {}
        self.warnings: list[str] = []

    def write(self, solver: Solver, root: Term, source: int, target: int) -> None:
        self.solver = solver
        self.root(root, source, target)
        while self.unwritten:
            shape, rule, place = self.unwritten.pop()
            self.move_to(place)
            with located(place):
                if isinstance(shape, Array):
                    arrays.write(self, shape, rule)
                else:
                    self.object(shape, rule)
            if not self.unwritten:
                self.unions.write()
            if self.any_order:
                check_steps_for(len(self.nfa.edges))

    def root(self, term: Term, source: int, target: int) -> None:
        self.value(term, source, target)

    def move_to(self, place: str) -> None:
        self.place = place
        self.nfa.set_place(place)

    def text(self, language: Language, source: int, target: int) -> None:
        for end in self.plain.write(language, source):
            self.nfa.add_epsilon(end, target)

    def after_whitespace(self, source: int) -> int:
        """The state after white space that starts at `source`, which has no other edge."""
        nfa, whitespace = self.nfa, self.whitespace
        if not whitespace.moves[0]:
            return source
        spend(3 * len(whitespace.moves))
        target = nfa.add_state()
        states = [source, *(nfa.add_state() if moves else target for moves in whitespace.moves[1:])]
        for state, moves, accepting in zip(
            states, whitespace.moves, whitespace.accepting, strict=True
        ):
            nfa.edges[state] += tuple([(chars, states[to]) for chars, to in moves])
            if accepting and state != target:
                nfa.add_epsilon(state, target)
        return target

    def after_punctuation(self, source: int, mark: str, *, counted: bool = False) -> int:
        """The state after a punctuation mark and the white space that follows it."""
        marked = self.nfa.add_state()
        self.nfa.add_edge(source, _byte(mark), marked)
        if counted:
            # White space that loops back to its start must not count again.
            self.nfa.counted.add(marked)
            comma, marked = marked, self.nfa.add_state()
            self.nfa.add_epsilon(comma, marked)
        return self.after_whitespace(marked)

    def value(self, term: Term, source: int, target: int) -> None:
        outer = self.place
        self.move_to(place_of(term) or outer)
        with located(self.place):
            self.one_of(self.solver.shapes_of(term), source, target)
        self.move_to(outer)

    def one_of(self, shapes: Sequence[Shape], source: int, target: int) -> None:
        spend(4 + 4 * len(shapes))
        if self.any_order and len(shapes) > 1:
            self.unions.note(shapes, self.any_order)
        texts: list[str] = []
        numerals: list[str] = []
        for shape in shapes:
            if isinstance(shape, Literal):
                self.nfa.add_bytes(source, shape.text, target)
            elif isinstance(shape, Number) and shape.only_value is not None:
                numerals += numbers.texts_of(shape.only_value, shape, self.solver.document.draft)
            elif isinstance(shape, Number):
                self.text(numbers.language_of(shape), source, target)
            elif isinstance(shape, String) and shape.values is not None:
                spend(len(shape.values) // 6)
                texts += (v for v in shape.values if shape.sure is ANY_TEXT or v in shape.sure)
            else:
                self.nfa.add_call(source, self.rule_for(shape), target)
        if numerals:
            self.text(languages.one_of(numerals), source, target)
        if texts:
            self.nfa.add_call(source, self.rule_for(String(values=tuple(texts))), target)

    def rule_for(self, shape: String | Array | Object) -> int:
        if isinstance(shape, Array):
            spend(weight(shape))
        start = self.rules.get(shape)
        if start is None:
            if isinstance(shape, String):
                start = self.string(shape)
            else:
                spend(20)
                # The counter counts commas.
                rule = self.nfa.add_rule(shape.most - 1 if shape.most else None)
                self.unwritten.append((shape, rule, self.place))
                start = rule.start
            self.rules[shape] = start
        return start

    def string(self, shape: String) -> int:
        least = shape.shortest
        counts_least = least > MAX_UNROLLED_MINIMUM and shape.sure is ANY_TEXT and not shape.values
        if counts_least:
            shape = String(longest=shape.longest or UNBOUNDED)
        language, longest = texts_and_bound(shape, ANY_TEXT, UNESCAPED_ASCII)
        nfa = self.nfa
        rule, opened = nfa.add_rule(longest), nfa.add_state()
        nfa.add_edge(rule.start, _byte('"'), opened)
        for end in self.quoted.write(language, opened, counted=longest is not None):
            nfa.add_edge(end, _byte('"'), rule.end)
            if counts_least:  # Any text has just one state.
                nfa.minimums[rule.start] = Minimum(rule.end, end, least)
        return rule.start

    def sequence(
        self, rule: Rule, brackets: str, most: int | None, elements: Elements[Key]
    ) -> None:
        """Writes brackets and commas round elements."""
        nfa = self.nfa
        start, may_close, write_next = elements
        ended: States[Key] = States(nfa)
        starts: dict[Key, int] = {}

        def add_choices(key: Key, state: int, is_first: bool) -> None:
            if may_close(key):
                nfa.add_edge(state, _byte(brackets[1]), rule.end)
            if most != 0:
                if key not in starts:
                    starts[key] = nfa.add_state()
                    write_next(key, starts[key], ended)
                source = (
                    state if is_first else self.after_punctuation(state, ",", counted=bool(most))
                )
                nfa.add_epsilon(source, starts[key])

        add_choices(start, self.after_punctuation(rule.start, brackets[0]), True)
        for key, state in ended.visit():
            add_choices(key, self.after_whitespace(state), False)

    def object(self, shape: Object, rule: Rule) -> None:
        for names in self.key_orders(shape):
            if self.has_set(shape, names):
                fallback = self.nfa.add_rule(shape.most - 1 if shape.most else None)
                declared = self.members_in(shape, names, self.member, any_order=False)
                self.sequence(fallback, "{}", shape.most, declared)
                self.unions.write_set(shape, names, rule, fallback.start)
            else:
                self.sequence(rule, "{}", shape.most, self.members(shape, names, self.member))

    def has_set(self, shape: Object, names: list[str]) -> bool:
        if self.any_order is None or not self.fits_set(shape, names):
            return False
        return len(names) > self.unions.keys_in_states.get(shape, FEW_KEYS)

    def fits_set(self, shape: Object, names: list[str]) -> bool:
        # Otherwise the shortest completion would depend on which optional keys are left.
        is_simple = shape.fewest <= max(len(shape.required), 1) and not shape.contains
        return self.is_json and is_simple and len(names) <= SET_BITS and shape.most != 0

    def is_closed(self, shape: Object) -> bool:
        return shape.declared is not None and not self.extra_properties

    def key_orders(self, shape: Object) -> list[list[str]]:
        """The orders in which to offer the named keys. None, if no object can be written."""
        spend(len(shape.named) // 4)
        names = list(dict.fromkeys([*(shape.declared or ()), *shape.named]))
        if not self.is_closed(shape):
            return [names]
        wanted = shape.asked_for.union(shape.declared or ())
        return [[name for name in names if name in wanted]] if shape.required <= wanted else []

    def member(self, keys: String, term: Term, source: int, target: int) -> None:
        keyed = self.nfa.add_state()
        self.key(keys, source, keyed)
        self.value(term, self.after_punctuation(self.after_whitespace(keyed), ":"), target)

    def key(self, keys: String, source: int, target: int) -> None:
        self.nfa.add_call(source, self.rule_for(keys), target)

    def members(self, shape: Object, names: list[str], write: WriteMember) -> Elements[_Members]:
        """In any order, if that is wanted and there are few enough keys for states."""
        if self.any_order is None:
            return self.members_in(shape, names, write, any_order=False)
        most = self.unions.keys_in_states.get(shape, self.any_order.keys_in_states)
        if len(names) > most:
            reason = f"there are over {SET_BITS}"
            if len(names) <= SET_BITS:
                reason = f"this kind of object can have only {most} in any order"
            self.warnings.append(declared_order_warning(self.place, reason))
        return self.members_in(shape, names, write, any_order=len(names) <= most)

    def members_in(
        self, shape: Object, names: list[str], write: WriteMember, *, any_order: bool
    ) -> Elements[_Members]:
        nfa = self.nfa
        extras = self.undeclared(shape)
        fewest = shape.fewest if shape.fewest > len(shape.required) else 0
        if extras and fewest > len(names) + 1:
            reason = "undeclared keys would have to differ from each other"
            self.solver.document.cannot_enforce(shape.fewest_pointer, reason)
            fewest = 0
        last_required = max(
            (i for i, name in enumerate(names) if name in shape.required), default=-1
        )
        required = sum(
            1 << i for i, name in enumerate(names) if any_order and name in shape.required
        )

        def has_required(key: _Members) -> bool:
            return not required & ~key.seen if any_order else key.position > last_required

        # The states from which the named key at a position, or a later one, can start.
        named: States[_Members] = States(nfa)

        def write_named(key: _Members, index: int, source: int, ended: States[_Members]) -> None:
            name = names[index]
            following = key._replace(position=key.position + 1, seen=key.seen | any_order << index)
            for met in subsets([i for i in sorted(key.unmet) if shape.contains[i].covers(name)]):
                spend(len(key.unmet) // 2)
                term = meeting(shape.named[name], shape, met)
                after = following._replace(
                    missing=max(key.missing - 1, 0), unmet=key.unmet - {*met}
                )
                write(String(values=(name,)), term, source, ended[after])
            if not any_order and name not in shape.required and following.position < len(names):
                nfa.add_epsilon(source, named[following])

        def write_next(key: _Members, source: int, ended: States[_Members]) -> None:
            if any_order:
                for index in range(len(names)):
                    if not key.seen >> index & 1:
                        write_named(key, index, source, ended)
            elif key.position < len(names):
                nfa.add_epsilon(source, named[key])
            for place, state in named.visit():
                write_named(place, place.position, state, ended)
            spend(len(extras) // 8)
            for keys, term, meets in (
                extras if key.extras and (any_order or has_required(key)) else ()
            ):
                if not meets <= key.unmet:
                    continue
                # A repeat of this key would not count again, and would replace this value.
                is_last = key.missing > 1 or any(shape.contains[index].term for index in meets)
                position = key.position if any_order else len(names)
                missing = max(key.missing - 1, 0)
                after = _Members(position, missing, key.unmet - meets, not is_last, key.seen)
                write(String(keys, keys), term, source, ended[after])

        def may_close(key: _Members) -> bool:
            return has_required(key) and not key.missing and not key.unmet

        start = _Members(0, fewest, frozenset(range(len(shape.contains))), True)
        return Elements(start, may_close, write_next)

    def undeclared(self, shape: Object) -> list[_Undeclared]:
        if shape not in self._undeclared:
            self._undeclared[shape] = [] if self.is_closed(shape) else self._kinds_of_member(shape)
        return self._undeclared[shape]

    def _kinds_of_member(self, shape: Object) -> list[_Undeclared]:
        regions = [(ANY_TEXT, ANYTHING)]
        for keys, term in shape.others:
            inside = [(region & keys, conjoin(held, term)) for region, held in regions]
            outside = (
                [] if keys is ANY_TEXT else [(region - keys, held) for region, held in regions]
            )
            regions = [(region, held) for region, held in inside + outside if region]
        regions = [(keys, term) for keys, term in regions if not self.solver.is_empty(term, 1)]
        unnamed = languages.none_of(shape.named) if regions else ANY_TEXT
        kinds = []
        for region, held in regions:
            for met in subsets(range(len(shape.contains))):
                keys = region & unnamed
                for some in (shape.contains[index] for index in met):
                    keys &= some.keys & languages.none_of(some.excepted)
                if keys:
                    kinds.append((keys, meeting(held, shape, met), frozenset(met)))
        return kinds
