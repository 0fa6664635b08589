"""Makes a grammar read its words whole, as a lexer would. That drops texts, and adds none.

Where spaces are optional, `aORbANDc` is one name, or a name and keywords in many ways. A state of
the table must follow them all, and there are too many such sets. Three restrictions remove them:

- Where a space may stand between two words, one must.
- The same holds between two marks that could be one token, as `/` and `/` open a comment.
- A name cannot be spelled as a keyword that could stand in its place.

The first two drop an edge only if it can still be taken after a space. For the third, the states
after keywords and in names are marked, and the subset construction applies it.
"""

import functools
import operator
import string
from collections.abc import Iterable

from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA, Symbols
from jaxkern.grammar._passes.distances import measure
from jaxkern.grammar._passes.rules.graphs import postorder
from jaxkern.grammar._regular import charset

_LETTERS = charset.of(string.ascii_letters)
_WORD = _LETTERS | charset.of(string.digits + "_")
_MARKS = charset.of(string.punctuation) & ~_WORD
_SPACE = charset.single(" ")


def has_names(nfa: NFA) -> bool:
    """Whether some word of any length can have a space after it. If not, the pass is of no use."""
    spend(len(nfa.edges))
    loops = [
        s for s, row in enumerate(nfa.edges) if any(to == s and _is_word(on) for on, to in row)
    ]
    after = postorder(loops, lambda state: nfa.epsilons.get(state, ()))
    return any(_is_space(symbols) for state in after for symbols, _ in nfa.edges[state])


def with_whole_words(nfa: NFA) -> NFA:
    return _Splitter(nfa).split()


def _union(sets: Iterable[Symbols]) -> Symbols:
    return functools.reduce(operator.or_, sets, 0)


def _is_space(symbols: Symbols) -> bool:
    return bool(symbols & _SPACE) and not symbols & (_WORD | _MARKS)


def _is_word(symbols: Symbols) -> bool:
    return bool(symbols & _LETTERS) and not symbols & _SPACE


def _is_letter(symbols: Symbols) -> bool:
    """One letter, in one case or in both."""
    return not symbols & ~_LETTERS and symbols.bit_count() <= 2


class _Splitter:
    """Leads each edge that may end a token to a copy of its target, which lacks some edges."""

    def __init__(self, nfa: NFA) -> None:
        spend(4 * len(nfa.edges))
        self._old, self._new = nfa, nfa.copy()
        self._rule_end = measure(nfa).rule_end
        self._closure = functools.cache(self._find_closure)
        self._after_space = functools.cache(self._find_after_space)
        self._redirected = functools.cache(self._redirect)
        # By the original, the symbols that may not follow at once, and whether a keyword ends here.
        self._copies: dict[tuple[int, Symbols, bool], int] = {}
        self._unwritten: list[tuple[int, Symbols, int]] = []
        # Free text must keep every edge, since the mask may not look at them.
        self._text = nfa.any_text | {state for state, text in nfa.free_text.items() if text.room}
        self._into: dict[int, Symbols] = {}
        self._after_letter: set[int] = set()
        spaced = set()
        for edges in nfa.edges:
            for symbols, target in edges:
                self._into[target] = self._into.get(target, 0) | symbols
                if _is_letter(symbols):
                    self._after_letter.add(target)
                elif _is_space(symbols):
                    spaced.add(target)
        self._token_starts = {state for target in spaced for state in self._closure(target)}
        # A keyword's last letter may open a frame, and is then the first that its rule reads.
        self._after_letter.update(rule for calls in nfa.calls.values() for rule, _ in calls)
        self._keyword_ends = 0  # Their last letters.

    def split(self) -> NFA:
        old, new = self._old, self._new
        for state in range(len(old.edges)):
            new.edges[state], calls = self._redirected(state)
            if calls:
                new.calls[state] = calls
        while self._unwritten:
            self._write_copy(*self._unwritten.pop())
        self._mark_names()
        return new

    def _find_closure(self, first: int) -> list[int]:
        states, seen = [first], {first}
        for state in states:
            for target in self._old.epsilons.get(state, ()):
                if target not in seen:
                    seen.add(target)
                    states.append(target)
        spend(2 + len(states))
        return states

    def _edges_from(self, first: int) -> list[tuple[Symbols, int]]:
        edges = [edge for state in self._closure(first) for edge in self._old.edges[state]]
        spend(1 + len(edges) // 4)
        return edges

    def _find_after_space(self, state: int) -> set[tuple[Symbols, int]]:
        """The edges that can be taken after a space."""
        spaced = [target for symbols, target in self._edges_from(state) if _is_space(symbols)]
        return {edge for target in spaced for edge in self._edges_from(target)}

    def _redirect(
        self, state: int
    ) -> tuple[tuple[tuple[Symbols, int], ...], tuple[tuple[int, int], ...]]:
        """The state's edges and calls, with the copies for their targets."""
        old = self._old
        edges, calls = old.edges[state], old.calls.get(state, ())
        spend(2 + 2 * len(edges) + 2 * len(calls))
        if state in self._text:
            return edges, calls
        words = {to: self._target(state, on, to) for on, to in edges if _is_word(on)}
        new_calls = []
        for rule, target in calls:
            last = self._last_symbols(rule)
            if _is_letter(last):
                target = self._after_keyword(last, target)
            elif not last & (_WORD | _MARKS):  # A character of several bytes, perhaps in a name.
                target = words.get(target, target)
            new_calls.append((rule, target))
        return tuple([(on, self._target(state, on, to)) for on, to in edges]), tuple(new_calls)

    def _last_symbols(self, rule: int) -> Symbols:
        return self._into.get(self._rule_end[rule], 0)

    def _target(self, source: int, symbols: Symbols, target: int) -> int:
        if target in self._old.ends:
            return target
        if _is_letter(symbols) and source in self._after_letter:
            return self._after_keyword(symbols, target)
        if _is_word(symbols) or (not symbols & ~_WORD and self._loop(target)):
            return self._copy(target, _WORD, is_keyword=False)
        if (
            symbols & _MARKS
            and symbols.bit_count() == 1
            and (source in self._token_starts or self._is_separable(source, symbols, target))
        ):
            longer = [to for on, to in self._after_space(target) if on == symbols]
            inside = [to for to in longer if to not in self._old.ends and not self._after_space(to)]
            seconds = (on for to in inside for on, _ in self._edges_from(to) if on.bit_count() == 1)
            return self._copy(target, _union(seconds) & _MARKS, is_keyword=False)
        return target

    def _after_keyword(self, letter: Symbols, target: int) -> int:
        is_keyword = bool(self._after_space(target)) and not self._loop(target)
        self._keyword_ends |= letter * is_keyword
        return self._copy(target, _WORD, is_keyword)

    def _loop(self, state: int) -> Symbols:
        """The symbols on which a name goes on in `state`."""
        return _union(on for on, to in self._old.edges[state] if to == state and _is_word(on))

    def _copy(self, state: int, barred: Symbols, is_keyword: bool) -> int:
        old = self._old
        if not self._text.isdisjoint(self._closure(state)):
            return state
        if not any(
            on & barred and self._is_separable(state, on, to) for on, to in self._edges_from(state)
        ):
            barred = 0
        if not (barred or is_keyword or self._loop(state)):
            return state
        key = (state, barred, is_keyword)
        if key not in self._copies:
            self._new.set_place(old.place_of(state))
            self._copies[key] = self._new.add_states(1)
            self._unwritten.append((state, barred, self._copies[key]))
            if is_keyword:
                self._new.keywords.add(self._copies[key])
        return self._copies[key]

    def _is_separable(self, state: int, symbols: Symbols, target: int) -> bool:
        return (
            target != state
            and not symbols & _SPACE
            and (symbols, target) in self._after_space(state)
        )

    def _write_copy(self, original: int, barred: Symbols, copy: int) -> None:
        old, new = self._old, self._new
        for state in self._closure(original):
            edges, calls = self._redirected(state)
            spend(1 + 2 * len(edges))
            for (symbols, old_target), (_, target) in zip(old.edges[state], edges, strict=True):
                if self._is_separable(original, symbols, old_target):
                    symbols &= ~barred
                if symbols:
                    new.add_edge(copy, symbols, target)
            for rule, target in calls:
                new.add_call(copy, rule, target)
            if state == old.end:
                new.add_epsilon(copy, state)

    def _mark_names(self) -> None:
        """Gives each name's state a second one, in which the name must go on."""
        new = self._new
        # A shortest completion must be able to enter and prolong a name without spelling a keyword.
        unsafe = set()
        for edges in new.edges:
            safe = {target for symbols, target in edges if symbols & ~self._keyword_ends}
            unsafe |= {target for _, target in edges} - safe
        for copy in self._copies.values():
            loops = [(on, to) for on, to in new.edges[copy] if to == copy and not on & _SPACE]
            if _is_word(_union(on for on, _ in loops)) and copy not in unsafe:
                new.names[copy] = unfinished = new.add_states(1)
                new.edges[unfinished] = tuple(loops)
                for rule, target in new.calls.get(copy, ()):
                    if target == copy:
                        new.add_call(unfinished, rule, target)
