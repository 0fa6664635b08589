"""Resolves a conflict by replacing a call with a copy of its rule.

In `from_choices(["[x"]) | array`, the choice reads `[` as text and the array pushes on it, and one
entry of the table cannot do both. Once the array's rule is copied in place of its call, neither
pushes. Calls inside the copy stay calls, and may conflict in their turn.
"""

from jaxkern.grammar._limits import spend
from jaxkern.grammar._nfa import NFA


def inline_call(nfa: NFA, source: int, rule_start: int, target: int) -> bool:
    """False if the rule has a counter, which needs a frame of its own. The NFA is then spoiled."""
    originals = [rule_start]
    copies = {rule_start: nfa.add_state()}

    def copy_of(state: int) -> int:
        if state in nfa.ends:
            return target
        if state not in copies:
            copies[state] = nfa.add_states(1)
            originals.append(state)
        return copies[state]

    for state in originals:
        if state in nfa.counted:
            return False
        edges = nfa.edges[state]
        calls, epsilons = nfa.calls.get(state, ()), nfa.epsilons.get(state, ())
        spend(2 + len(edges) + len(calls) + len(epsilons))
        for symbols, following in edges:
            nfa.add_edge(copies[state], symbols, copy_of(following))
        for rule, following in calls:
            nfa.add_call(copies[state], rule, copy_of(following))
        for following in epsilons:
            nfa.add_epsilon(copies[state], copy_of(following))
    calls = nfa.calls[source]
    spend(len(calls) // 32)
    index = calls.index((rule_start, target))
    nfa.calls[source] = calls[:index] + calls[index + 1 :]
    nfa.add_epsilon(source, copies[rule_start])
    return True
