"""Inlines the rules that do not recurse outside brackets, and minimizes the result.

    sum ::= term ("+" term)*            term ::= atom ("*" atom)*

`expand` would write `atom` four times here, and twice as often for each further level of
precedence. Flattened, `sum` is `atom (("+" | "*") atom)*`, which has two states.
"""

import itertools
from collections.abc import Collection, Mapping

from jaxkern.grammar._ir import Reference
from jaxkern.grammar._limits import allowance, steps_left
from jaxkern.grammar._passes.rules.automata import Atom, RuleAutomaton, RuleNFA
from jaxkern.grammar._passes.rules.graphs import cycles, postorder
from jaxkern.grammar._passes.rules.unroll import Copy, Unroller

# The pass is optional, so it gets only a share of the compiler's steps.
_STEPS_FOR_A_RULE = 100_000
_STEPS_IN_ALL = 400_000
_WORTHWHILE_SHARE = 0.75


def flatten(automata: dict[str, RuleAutomaton], kept: Collection[str]) -> None:
    """Replaces each rule that this makes much smaller. The rules of `kept` are never inlined."""
    references = {
        name: [atom.name for atom in rule.atoms() if isinstance(atom, Reference)]
        for name, rule in automata.items()
    }
    recursive = set(itertools.chain(*cycles(automata, references.__getitem__)))
    flat: dict[str, RuleAutomaton] = {}
    sizes: dict[str, int] = {}  # The states that `expand` will write for each rule.
    stop_at = steps_left() - _STEPS_IN_ALL
    for name in postorder(automata, references.__getitem__):
        rule = automata[name]
        calls = {
            (a.name, to) for row in rule.edges for a, to in row.items() if isinstance(a, Reference)
        }
        sizes[name] = len(rule.edges) + sum(sizes.get(callee, 1) - 1 for callee, _ in calls)
        if name in kept:
            continue
        if not calls:
            flat[name] = rule
        elif name not in recursive and steps_left() > stop_at:
            with allowance(_STEPS_FOR_A_RULE):
                flat[name] = rule = Inlined(name, rule, flat, max_depth=1).nfa.determinized()
                # An error could no longer name the rules inside, so a small gain is not worth it.
                if len(rule.edges) <= _WORTHWHILE_SHARE * sizes[name]:
                    automata[name], sizes[name] = rule, len(rule.edges)


class Inlined(Unroller):
    """An NFA over atoms for a rule, with a copy in place of each reference to one of `callees`."""

    def __init__(
        self, name: str, rule: RuleAutomaton, callees: Mapping[str, RuleAutomaton], max_depth: int
    ) -> None:
        super().__init__(callees, max_depth)
        self.nfa = RuleNFA()
        self._write_from(self.nfa.start, rule, name, self.nfa.end)

    def _add_states(self, count: int, name: str) -> int:
        return min(self.nfa.add_state() for _ in range(count))

    def _add_epsilon(self, source: int, target: int) -> None:
        self.nfa.add_epsilon(source, target)

    def _write_atom(self, copy: Copy, state: int, atom: Atom, to: int) -> None:
        self.nfa.add_edge(copy.states[state], atom, copy.states[to])
