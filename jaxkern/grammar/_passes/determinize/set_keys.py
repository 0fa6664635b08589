"""What the guards of a set need to know about its keys."""

from jaxkern.grammar._nfa import NFA, Options
from jaxkern.grammar._passes.distances import NEVER, Distances


class SetKeys:
    def __init__(self, nfa: NFA, distances: Distances) -> None:
        self._rule_end, self._length = distances.rule_end, distances.length
        self.rules = {rule.end: rule for rule in nfa.sets.values()}
        self._ordered: dict[Options, list[tuple[int, int]]] = {}
        # Each state's length, less the member of any required key that it is in.
        self.lengths = distances.length.copy()
        for state, key in nfa.in_required_key.items():
            if self.lengths[state] < NEVER:
                self.lengths[state] -= self.share(self._rule_end[state], key)

    def share(self, end: int, key: int) -> int:
        """What a key takes off the need of the rule that has this end."""
        required = self.rules[end].required
        return self._length[required[key]] % NEVER if key < len(required) else 0

    def total(self, end: int) -> int:
        """The length of all the rule's required members. NEVER or more, if one has none."""
        return sum(self._length[state] for state in self.rules[end].required)

    def in_order(self, options: Options) -> list[tuple[int, int]]:
        """Those that are alive, the required first, since they add nothing to the need."""
        if options not in self._ordered:
            alive = [(key, state) for key, state in options if self._rule_end[state] >= 0]
            required = len(self.rules[self._rule_end[alive[0][1]]].required) if alive else 0
            alive.sort(key=lambda option: (option[0] >= required, self._length[option[1]]))
            self._ordered[options] = alive
        return self._ordered[options]
