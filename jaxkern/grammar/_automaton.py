"""Runs the passes that take an NFA to its table: distances, determinize, and inline as needed."""

from jaxkern.grammar import _table
from jaxkern.grammar._limits import (
    FREE_DEPTH,
    MAX_DEPTH,
    MAX_SHORTEST_TEXT,
    GrammarError,
    LimitError,
    metered,
)
from jaxkern.grammar._nfa import BYTES, NFA
from jaxkern.grammar._passes.determinize import Conflict, determinize
from jaxkern.grammar._passes.distances import NEVER, Alphabet, Distances, measure, measure_in
from jaxkern.grammar._passes.inline import inline_call

_MAX_INLINING_ROUNDS = 8


class NothingMatches(GrammarError):
    """The grammar accepts no text."""


class Automaton:
    """An NFA, and its table for vocabularies that have a token for every byte."""

    def __init__(self, nfa: NFA) -> None:
        self.nfa = nfa
        try:
            self._distances = measure(nfa)
        except LimitError as error:
            raise error.at(nfa.commonest_place(range(len(nfa.edges)))) from None
        _check(nfa, self._distances)
        try:
            self.table = determinize(nfa, self._distances)
        except Conflict as conflict:
            self.table = self._inlined(conflict)

    def _inlined(self, conflict: Conflict) -> _table.Table:
        """Inlines the calls that conflict, one level in each round, until none does."""
        for _ in range(_MAX_INLINING_ROUNDS):
            try:
                if not all(inline_call(self.nfa, *call) for call in sorted(conflict.calls)):
                    break
                self._distances = measure(self.nfa)
                return determinize(self.nfa, self._distances)
            except Conflict as deeper:
                conflict = deeper
            except LimitError:
                break
        raise GrammarError(
            "the grammars cannot be combined exactly: one reads as plain text what the other "
            "reads as JSON with free nesting or a length bound. Put a marker between them, or "
            "let them start differently"
        )

    def table_for(self, alphabet: Alphabet) -> _table.Table:
        """The table for a vocabulary, whose completions use only the tokens of `alphabet`."""
        if alphabet.single_bytes == BYTES:
            return self.table
        with metered():
            spelled, unspelled = measure_in(self.nfa, alphabet), self._distances
            if spelled.length[self.nfa.start] == NEVER:
                raise GrammarError(
                    "the vocabulary cannot spell any text of the grammar: it has no token of its "
                    f"own for {self._missing_bytes(alphabet)!r}"
                )
            if (spelled.length, spelled.max_count) == (unspelled.length, unspelled.max_count):
                return self.table
            counts = list(zip(spelled.max_count, unspelled.max_count, strict=True))
            # A tighter bound on a state would also bar a token that only passes through it.
            if alphabet.longer_tokens and any(0 <= own < other for own, other in counts):
                raise GrammarError(
                    "the vocabulary cannot be held to the grammar's length bounds: it has no "
                    f"token of its own for {self._missing_bytes(alphabet)!r}"
                )
            # A state that no token can go on from stays, since a token may pass through it.
            max_count = [own if own >= 0 else other for own, other in counts]
            distances = unspelled._replace(length=spelled.length, max_count=max_count)
            return determinize(self.nfa, distances)

    def _missing_bytes(self, alphabet: Alphabet) -> bytes:
        """One byte from each edge that no single byte of the alphabet can take."""
        missing = {
            (symbols & -symbols).bit_length() - 1
            for edges in self.nfa.edges
            for symbols, _ in edges
            if not symbols & (alphabet.single_bytes | ~BYTES)
        }
        return bytes(sorted(missing)[:16])


def _check(nfa: NFA, distances: Distances) -> None:
    if distances.length[nfa.start] == NEVER:
        raise NothingMatches("the grammar matches no text")
    # Every rule round one that is past a limit is past it too, so these name the innermost.
    too_long = [n for n in set(distances.length) if MAX_SHORTEST_TEXT < n < NEVER]
    if too_long:
        raise LimitError(
            f"the grammar demands a text longer than the limit of {MAX_SHORTEST_TEXT:,} bytes"
        ).at(nfa.place_of(distances.length.index(min(too_long))))
    if max(distances.depth) > MAX_DEPTH - FREE_DEPTH:
        raise LimitError(
            f"the grammar demands nesting deeper than the limit of {MAX_DEPTH - FREE_DEPTH} levels"
        ).at(nfa.place_of(distances.depth.index(MAX_DEPTH - FREE_DEPTH + 1)))
