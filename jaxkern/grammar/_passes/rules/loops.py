"""Turns left recursion, and a rule's tail calls of itself, into loops.

    A ::= A "x" | "y" A | "z"        becomes        A ::= "y"* "z" "x"*

A reference at a rule's start is not called: the text starts with some other atom, and wherever the
callee could end, an ε-edge leads to what follows the reference. For rules that start with each
other this is the left-corner transform. `expand` makes loops of the other tail calls.
"""

from collections.abc import Mapping

from jaxkern.grammar._ir import Reference
from jaxkern.grammar._passes.rules.automata import RuleAutomaton, RuleNFA


def first_references(rule: RuleAutomaton) -> list[str]:
    return [atom.name for atom in rule.edges[0] if isinstance(atom, Reference)]


def without_left_recursion(name: str, group: Mapping[str, RuleAutomaton]) -> RuleAutomaton:
    """The rule `name`, made to start with no rule of `group`, of which it is one."""
    nfa = RuleNFA()
    ends = {member: nfa.add_state() for member in group}
    nfa.add_epsilon(ends[name], nfa.end)
    for member, rule in group.items():
        first = nfa.include(rule, ends[member])
        for atom, target in rule.edges[0].items():
            if isinstance(atom, Reference) and atom.name in group:
                nfa.add_epsilon(ends[atom.name], first + target)
            else:
                nfa.add_edge(nfa.start, atom, first + target)
    return nfa.determinized()


def without_self_calls(name: str, rule: RuleAutomaton) -> RuleAutomaton:
    """The rule with loops in place of the references to itself that come first or last."""
    own = Reference(name)
    if not any(own in edges for edges in rule.edges):
        return rule
    tail_calls = {
        s for s, edges in enumerate(rule.edges) if own in edges and rule.ends_at(edges[own])
    }
    edges = [
        {atom: to for atom, to in edges.items() if atom != own or state not in tail_calls}
        for state, edges in enumerate(rule.edges)
    ]
    nfa = RuleNFA()
    first = nfa.include(RuleAutomaton(edges, rule.final), nfa.end)
    for state in tail_calls:
        nfa.add_epsilon(first + state, nfa.start)
    for atom, target in edges[0].items():
        if atom == own:
            nfa.add_epsilon(nfa.end, first + target)
        else:
            nfa.add_edge(nfa.start, atom, first + target)
    return nfa.determinized()
