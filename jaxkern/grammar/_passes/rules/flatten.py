"""Inlines the rules that do not recurse outside brackets, and minimizes the result.

    sum ::= term ("+" term)*            term ::= atom ("*" atom)*

`expand` would write `atom` four times here, and twice as often for each further level of
precedence. Flattened, `sum` is `atom (("+" | "*") atom)*`, which has two states.
"""

import itertools

from jaxkern.grammar._ir import Reference
from jaxkern.grammar._limits import allowance, steps_left
from jaxkern.grammar._passes.rules.automata import RuleAutomaton, RuleNFA
from jaxkern.grammar._passes.rules.graphs import cycles, postorder

# The pass is optional, so it gets only a share of the compiler's steps.
_STEPS_FOR_A_RULE = 100_000
_STEPS_IN_ALL = 400_000
_WORTHWHILE_SHARE = 0.75


def flatten(automata: dict[str, RuleAutomaton]) -> None:
    """Replaces each rule that this makes much smaller than its expansion."""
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
        if not calls:
            flat[name] = rule
        elif name not in recursive and steps_left() > stop_at:
            with allowance(_STEPS_FOR_A_RULE):
                flat[name] = rule = _inlined(rule, flat).determinized()
                # An error could no longer name the rules inside, so a small gain is not worth it.
                if len(rule.edges) <= _WORTHWHILE_SHARE * sizes[name]:
                    automata[name], sizes[name] = rule, len(rule.edges)


def _inlined(rule: RuleAutomaton, callees: dict[str, RuleAutomaton]) -> RuleNFA:
    nfa = RuleNFA()
    states = [nfa.add_state() for _ in rule.edges]
    nfa.add_epsilon(nfa.start, states[0])
    copies: dict[tuple[str, int], int] = {}
    for source, edges, is_final in zip(states, rule.edges, rule.final, strict=True):
        if is_final:
            nfa.add_epsilon(source, nfa.end)
        for atom, target in edges.items():
            if isinstance(atom, Reference) and atom.name in callees:
                if (atom.name, target) not in copies:
                    copies[atom.name, target] = nfa.include(callees[atom.name], states[target])
                nfa.add_epsilon(source, copies[atom.name, target])
            else:
                nfa.add_edge(source, atom, states[target])
    return nfa
