"""Takes an NFA through the compiler's passes, and keeps the result."""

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

_MAX_INLINING_ROUNDS = 8


class NothingMatches(GrammarError):
    """The grammar accepts no text."""


class Automaton:
    """An NFA, and its table for writers that have every single byte."""

    def __init__(self, nfa: NFA) -> None:
        self.nfa = nfa
        self._distances = measure(nfa)
        _check(nfa, self._distances)
        try:
            self.table = determinize(nfa, self._distances)
        except Conflict as conflict:
            self.table = self._inlined(conflict)

    def _inlined(self, conflict: Conflict) -> _table.Table:
        """Where one grammar pushes on a byte that another just reads, copies the call in line."""
        for _ in range(_MAX_INLINING_ROUNDS):
            try:
                if not all(self.nfa.inline(*call) for call in sorted(conflict.calls)):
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
        """The table whose lengths, and so whose dead ends, are those of writing in `alphabet`."""
        if alphabet.single_bytes == BYTES:
            return self.table
        with metered():
            spelled, unspelled = measure_in(self.nfa, alphabet), self._distances
            if spelled.length[self.nfa.start] == NEVER:
                raise GrammarError(
                    "the vocabulary cannot spell any text of the grammar: it has no token of its "
                    f"own for {self._missing_bytes(alphabet)!r}"
                )
            if spelled == unspelled:
                return self.table
            counts = list(zip(spelled.max_count, unspelled.max_count, strict=True))
            # A tighter bound on a state would also bar a piece that only passes through it.
            if alphabet.longer_pieces and any(0 <= own < other for own, other in counts):
                raise GrammarError(
                    "the vocabulary cannot be held to the grammar's length bounds: it has no "
                    f"token of its own for {self._missing_bytes(alphabet)!r}"
                )
            # A state that no piece can go on from stays, since a piece may pass through it.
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
    if max(length for length in distances.length if length != NEVER) > MAX_SHORTEST_TEXT:
        raise LimitError(
            f"the grammar demands a text longer than the limit of {MAX_SHORTEST_TEXT:,} bytes"
        )
    if distances.deepest > MAX_DEPTH - FREE_DEPTH:
        raise LimitError(
            f"the grammar demands nesting deeper than the limit of {MAX_DEPTH - FREE_DEPTH} levels"
        )
