"""Cuts the parts that lie between brackets out of a rule, so that each can have a stack frame.

Every pair of (), [] or {} is cut, whether or not it holds recursion. Rules that read the same
bracket at once then agree that it pushes. Recursion that is left is cut at the character before it
and at the end of the text after it, as `"<b>" body "</b>"` is at its two `>`.

Any cut keeps the rule's texts. A poor one shows as a conflict, and is then undone.
"""

from collections.abc import Callable, Collection, Hashable, Iterator

from jaxkern.grammar._ir import Characters, Reference, Text, Token
from jaxkern.grammar._limits import spend
from jaxkern.grammar._passes.rules.automata import Atom, Bracket, RuleAutomaton, explore
from jaxkern.grammar._passes.rules.graphs import postorder

_CLOSER_OF: dict[Atom, Atom] = {Text(pair[0]): Text(pair[1]) for pair in ("()", "[]", "{}")}
_BRACKETS = {*_CLOSER_OF, *_CLOSER_OF.values()}
_BEFORE, _AFTER = -1, -2  # A bracket's first and last states, beside those of the rule.


def has_unmatched_brackets(rule: RuleAutomaton) -> bool:
    return not _BRACKETS.isdisjoint(rule.atoms())


def _can_push_or_pop(atom: Atom) -> bool:
    return isinstance(atom, Text | Token) or (
        isinstance(atom, Characters) and 0 <= atom.chars < 1 << 0x80
    )


class Cutter:
    """Cuts all of a grammar's rules, which share the brackets that are alike."""

    def __init__(self) -> None:
        self._brackets: dict[Hashable, Bracket] = {}

    def at_brackets(self, name: str, rule: RuleAutomaton) -> RuleAutomaton:
        if _CLOSER_OF.keys().isdisjoint(rule.atoms()):
            return rule
        rule = _copy_of(rule)
        # Inner brackets must be cut first, and nearly always come first in this order.
        order = postorder([0], lambda state: rule.edges[state].values())
        while sum(self._at_openers(name, rule, state) for state in order):
            spend(len(order))
        return _trimmed(rule)

    def _at_openers(self, name: str, rule: RuleAutomaton, state: int) -> bool:
        was_cut = False
        for opener, closer in _CLOSER_OF.items():
            if opener in rule.edges[state]:
                was_cut |= self._cut(
                    name,
                    rule,
                    (state, opener),
                    closes=lambda atom, _, closer=closer: atom == closer,  # type: ignore[misc]
                    is_outside=lambda s: not _CLOSER_OF.keys().isdisjoint(rule.edges[s]),
                )
        return was_cut

    def round_recursion(
        self, name: str, rule: RuleAutomaton, cycle: Collection[str]
    ) -> RuleAutomaton:
        """Cuts round the references to `cycle` that have characters on both sides."""
        sources: list[list[tuple[Atom, int]]] = [[] for _ in rule.edges]
        recursing = []
        for state, edges in enumerate(rule.edges):
            for atom, target in edges.items():
                sources[target].append((atom, state))
                if isinstance(atom, Reference) and atom.name in cycle:
                    recursing += [state] if state and not rule.final[target] else []
        if not recursing:
            return rule
        # The states from which recursion comes with no character first, and before the rule ends.
        just_before = set(
            postorder(recursing, lambda s: (p for a, p in sources[s] if not _can_push_or_pop(a)))
        )
        before = set(
            postorder(recursing, lambda s: (p for _, p in sources[s] if not rule.final[p]))
        )
        original, rule = rule, _copy_of(rule)

        def closes(atom: Atom, target: int) -> bool:
            text_goes_on = all(map(_can_push_or_pop, original.edges[target]))
            return _can_push_or_pop(atom) and (
                target == 0 or rule.final[target] or not (text_goes_on or target in before)
            )

        def cut_and_follow(state: int) -> Iterator[int]:
            for atom, target in original.edges[state].items():
                if target in just_before and _can_push_or_pop(atom):
                    self._cut(name, rule, (state, atom), closes=closes, is_outside=lambda s: s == 0)
            return iter(rule.edges[state].values())

        postorder([0], cut_and_follow)
        return _trimmed(rule)

    def _cut(
        self,
        name: str,
        rule: RuleAutomaton,
        opening: tuple[int, Atom],
        closes: Callable[[Atom, int], bool],
        is_outside: Callable[[int], bool],
    ) -> bool:
        """Replaces the `opening` edge with a bracket for each state at which it can be closed.

        Does nothing, and returns False, if some path is not closed before it gets outside.
        """
        source, opener = opening
        inside = [rule.edges[source][opener]]
        seen = set(inside)
        closed_at: dict[int, None] = {}
        for state in inside:
            spend(2 + len(rule.edges[state]))
            if rule.final[state] or is_outside(state):
                return False
            for atom, target in rule.edges[state].items():
                if closes(atom, target):
                    closed_at[target] = None
                elif target not in seen:
                    seen.add(target)
                    inside.append(target)

        def body_to(end: int) -> RuleAutomaton:
            def follow(state: int) -> Iterator[tuple[Atom, int]]:
                if state == _BEFORE:
                    yield opener, inside[0]
                elif state != _AFTER:
                    for atom, target in rule.edges[state].items():
                        if not closes(atom, target):
                            yield atom, target
                        elif target == end:
                            yield atom, _AFTER

            return explore(_BEFORE, follow, lambda state: state == _AFTER)

        bodies = {end: body_to(end) for end in closed_at}
        del rule.edges[source][opener]
        for end, body in bodies.items():
            key = tuple([frozenset(edges.items()) for edges in body.edges])
            bracket = Bracket(body, name, is_guess=opener not in _CLOSER_OF)
            bracket = self._brackets.setdefault(key, bracket)
            # An equal bracket that was inlined from another rule may lead elsewhere from here.
            if rule.edges[source].setdefault(bracket, end) != end:
                rule.edges[source][Bracket(body, name, bracket.is_guess)] = end
        return True


def _copy_of(rule: RuleAutomaton) -> RuleAutomaton:
    return RuleAutomaton([edges.copy() for edges in rule.edges], rule.final)


def _trimmed(rule: RuleAutomaton) -> RuleAutomaton:
    return explore(0, lambda state: rule.edges[state].items(), rule.final.__getitem__)
