"""Finds the objects that one brace may open together, and lets them share a set of keys."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxkern.grammar._frontends.json_schema import sets
from jaxkern.grammar._frontends.json_schema.elements import meeting, subsets
from jaxkern.grammar._frontends.json_schema.key_order import CHEAP_MEANS, AnyOrder
from jaxkern.grammar._frontends.json_schema.shapes import EVERY_SHAPE, Array, Object, Shape
from jaxkern.grammar._frontends.json_schema.terms import ANYTHING, Term
from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import Branch, Rule, Union
from jaxkern.grammar._regular.languages import ANY_TEXT
from jaxkern.grammar._table import SET_BITS

if TYPE_CHECKING:
    from jaxkern.grammar._frontends.json_schema.writer import Writer

# Some unions take a state for each set of keys, which suits any frame. That is as quick if they are
# closed and have few sets in all, or if they have few names and more branches than names.
_FEW_SETS, _FEW_NAMES = 128, 5
# The most items, by a rough count, in the states that read several branches of one union at once.
_MAX_OVERLAP = 45_000  # That is about half a second's work.
# For that count: a member's states besides its key's, and what a state costs besides its items.
_MEMBER_STATES, _STATE_ITEMS = 16, 6


class Unions:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        # The most keys for which each object that shares no set may have a state for each set.
        self.keys_in_states: dict[Object, int] = {}
        self._seen: set[frozenset[Shape]] = set()
        self._unwritten: list[tuple[dict[Object, list[str]], dict[str, int]]] = []
        self._branches: set[Object] = set()
        self._rules: dict[tuple[Object, bool], int] = {}

    def __contains__(self, shape: Object) -> bool:
        return shape in self._branches

    def note(self, shapes: Sequence[Shape], means: AnyOrder) -> None:
        """`shapes` are the choices for one value. Their members and items may be unions in turn."""
        writer, pending = self._writer, [shapes]
        while pending:
            choices = dict.fromkeys(pending.pop())
            objects = [shape for shape in choices if isinstance(shape, Object)]
            arrays = [shape for shape in choices if isinstance(shape, Array)]
            groups: list[list[Term]] = []
            if self._is_new(objects):
                self._add(objects, means)
                opened = [shape for shape in objects if not writer.is_closed(shape)]
                for name in dict.fromkeys(name for shape in objects for name in shape.named):
                    offering = [o for o in objects if name in o.named or not writer.is_closed(o)]
                    groups.append([shape.member(name) for shape in offering])
                groups.append([term for shape in opened for _, term in shape.others])
                if any(all(keys is not ANY_TEXT for keys, _ in o.others) for o in opened):
                    groups[-1].append(ANYTHING)
            if self._is_new(arrays):
                for index in range(1 + max(len(shape.prefix) for shape in arrays)):
                    groups.append([term for shape in arrays for term in _items(shape, index)])
            for group in groups:
                spend(4 + 2 * len(group))
                if len(terms := dict.fromkeys(group)) > 1:
                    pending.append([s for term in terms for s in writer.solver.shapes_of(term)])

    def _is_new(self, shapes: Sequence[Shape]) -> bool:
        spend(len(shapes))
        if len(shapes) < 2 or frozenset(shapes) in self._seen:
            return False
        self._seen.add(frozenset(shapes))
        return True

    def _add(self, objects: list[Object], means: AnyOrder) -> None:
        writer = self._writer
        names_of = {shape: names for shape in objects for names in writer.key_orders(shape)}
        bits, most = self._bits(names_of) if means.shares_sets else None, means.keys_in_states
        is_small = self._is_small(names_of)
        if bits is not None and not is_small and self._overlaps_too_much(names_of):
            bits, most = None, CHEAP_MEANS.keys_in_states
        if bits is not None:
            self._unwritten.append((names_of, bits))
            self._branches.update(names_of)
        # Every branch would otherwise copy the states of any JSON value for its own residual.
        writer.nfa.has_rough_needs |= any(map(self._is_open, names_of))
        for shape in objects if bits is None or is_small else ():
            self.keys_in_states[shape] = min(most, self.keys_in_states.get(shape, most))

    def _is_small(self, names_of: dict[Object, list[str]]) -> bool:
        if len({*itertools.chain(*names_of.values())}) <= min(_FEW_NAMES, len(names_of) - 1):
            return True
        count = sum(1 << len(names) for names in names_of.values())
        return count <= _FEW_SETS and not any(map(self._is_open, names_of))

    def _overlaps_too_much(self, names_of: dict[Object, list[str]]) -> bool:
        """Each set of branches that some members leave alive reads all its keys in new states."""
        writer, everyone = self._writer, (1 << len(names_of)) - 1
        opened = sum(1 << i for i, shape in enumerate(names_of) if self._is_open(shape))
        # For each name, the branches that have each kind of value for it.
        kinds: dict[str, dict[tuple[Shape, ...], int]] = {}
        for index, (shape, names) in enumerate(names_of.items()):
            spend(2 * len(names))
            for name in names:
                of_name = kinds.setdefault(name, {})
                kind = (*writer.solver.shapes_of(shape.named[name]),)
                of_name[kind] = of_name.get(kind, 0) | 1 << index
        alive, owners = {everyone}, {}
        for name, of_name in kinds.items():
            owners[name] = sum(of_name.values())
            tolerant = opened & ~owners[name] | of_name.pop(EVERY_SHAPE, 0)
            of_name.pop((), 0)
            left = {tolerant | some for some in (0, *of_name.values(), sum(of_name.values()))}
            spend(1 + len(alive) * len(left) // 4)
            alive |= {both for some in alive for other in left if (both := some & other) & both - 1}
            if len(alive) > _MAX_OVERLAP // _MEMBER_STATES:
                return True
        spend(len(alive) * len(owners) // 4)
        items = 0
        for some, (name, declaring) in itertools.product(alive, owners.items()):
            readers = (some & (declaring | opened)).bit_count()
            if some & declaring and readers > 1:
                items += (len(name) + _MEMBER_STATES) * (readers + _STATE_ITEMS)
        return items > _MAX_OVERLAP

    def _is_open(self, shape: Object) -> bool:
        return bool(self._writer.undeclared(shape))

    def _bits(self, names_of: dict[Object, list[str]]) -> dict[str, int] | None:
        """A bit for each name, or None if the objects cannot share a set."""
        writer = self._writer
        # The frame has one counter, and each branch would count other keys in it.
        can_share = (o.most is None and writer.fits_set(o, names) for o, names in names_of.items())
        if not all(can_share):
            return None
        owners: dict[str, list[Object]] = {}
        for shape, names in names_of.items():
            spend(len(names))
            for name in names:
                owners.setdefault(name, []).append(shape)
        if len(owners) <= SET_BITS:
            return {name: bit for bit, name in enumerate(owners)}
        if any(map(self._is_open, names_of)):
            return None
        # A name ends every branch that lacks it, so those may use its bit for another.
        bits, taken = {}, dict.fromkeys(names_of, 0)
        for name in sorted(owners, key=lambda name: -len(owners[name])):
            used = functools.reduce(operator.or_, [taken[shape] for shape in owners[name]])
            free = ~used & (used + 1)
            bits[name] = free.bit_length() - 1
            taken |= {shape: taken[shape] | free for shape in owners[name]}
        return bits if max(bits.values()) < SET_BITS else None

    def write_set(self, shape: Object, names: list[str], rule: Rule, fallback: int) -> None:
        """Writes an object's own rule, which then also serves as a branch where it can."""
        inline = sets.has_escapes(names)
        sets.write_object(self._writer, shape, names, rule, fallback, inline=inline)
        if shape in self:
            self._rules[shape, inline] = rule.start

    def write(self) -> None:
        """If one object of a union has a set, gives the others each a second rule that has one."""
        writer, nfa = self._writer, self._writer.nfa
        while self._unwritten:
            names_of, bits = self._unwritten.pop()
            called = {shape: writer.rules[shape] for shape in names_of if shape in writer.rules}
            if nfa.sets.keys().isdisjoint(called.values()):
                continue
            numbers = {name: number for number, name in enumerate(bits)}
            inline, branches = sets.has_escapes(bits), {}
            for shape, start in called.items():
                names = names_of[shape]
                spend(4 + len(names))
                if (shape, inline) not in self._rules:
                    rule = nfa.add_rule()
                    sets.write_object(writer, shape, names, rule, start, inline=inline)
                    self._rules[shape, inline] = rule.start
                keys = tuple([numbers[name] for name in sets.in_order_of_keys(shape, names)])
                branches[start] = Branch(self._rules[shape, inline], keys, self._is_open(shape))
            nfa.unions.append(Union(branches, tuple(bits.values())))


def _items(shape: Array, index: int) -> list[Term]:
    """An item is read once for each set of `contains` that it may meet."""
    in_reach = [i for i, some in enumerate(shape.contains) if some.first <= index]
    return [meeting(shape.item(index), shape, met) for met in subsets(in_reach)]
