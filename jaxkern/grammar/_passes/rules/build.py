"""Makes an automaton of each rule, callees first, and runs the passes that rewrite one rule.

An automaton leaves out its rule's empty text, and a reference to such a rule is made optional. Then
recursion that comes first or last only because its neighbour may be empty is plain to see.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jaxkern.grammar._ir import (
    Characters,
    Choice,
    Expression,
    Reference,
    Repeat,
    RuleSet,
    Sequence,
    Text,
)
from jaxkern.grammar._limits import located, spend
from jaxkern.grammar._passes.rules import loops
from jaxkern.grammar._passes.rules.automata import Bracket, RuleAutomaton, RuleNFA
from jaxkern.grammar._passes.rules.brackets import Cutter, has_unmatched_brackets
from jaxkern.grammar._passes.rules.flatten import Inlined, flatten
from jaxkern.grammar._passes.rules.graphs import cycles, postorder
from jaxkern.grammar._regular import charset

# A rule of leaves with up to so many edges is inlined, which shows its characters to its users.
_SHORT_RULE = 32
# The same for one that opens a bracket for its caller to close, or the reverse.
_SHORT_RULE_WITH_BRACKET = 1000


class Rules(NamedTuple):
    """A grammar with no left recursion."""

    automata: dict[str, RuleAutomaton]  # None reads the empty text.
    start: str
    may_be_empty: bool
    spacing: set[str]  # The rules for the space between tokens, which no pass inlines.
    bodies: dict[Bracket, RuleAutomaton]  # To write in place of the brackets' own.


def with_flat_frames(rules: Rules, max_depth: int) -> tuple[Rules, list[str]]:
    """The same texts with a minimal automaton for each frame, and the rules that were unrolled."""
    callees = {name: rule for name, rule in rules.automata.items() if name not in rules.spacing}
    unrolled: dict[str, None] = {}
    bodies: dict[Bracket, RuleAutomaton] = {}

    def flat(name: str, rule: RuleAutomaton) -> RuleAutomaton:
        with located(place_of(name)):
            inlined = Inlined(name, rule, callees, max_depth)
            unrolled.update(inlined.unrolled)
            return inlined.nfa.determinized()

    def brackets_in(rule: RuleAutomaton) -> list[Bracket]:
        return [atom for atom in rule.atoms() if isinstance(atom, Bracket)]

    def flatten_and_follow(bracket: Bracket) -> list[Bracket]:
        bodies[bracket] = flat(bracket.rule, bracket.body)
        return brackets_in(bodies[bracket])

    start = flat(rules.start, rules.automata[rules.start])
    postorder(brackets_in(start), flatten_and_follow)
    automata = rules.automata | {rules.start: start}
    return rules._replace(automata=automata, bodies=bodies), list(unrolled)


def place_of(name: str) -> str:
    """How an error names a rule. A lone expression is a rule with no name."""
    return f"rule {name!r}" if name else ""


def build(rule_set: RuleSet) -> Rules:
    references: dict[str, list[str]] = {}

    def references_of(name: str) -> list[str]:
        with located(place_of(name)):
            nodes = postorder([rule_set.rules[name]], _children)
        references[name] = [node.name for node in nodes if isinstance(node, Reference)]
        return references[name]

    order = postorder([rule_set.start], references_of)
    nullable = _nullable_rules(rule_set, order, references)
    # With no reference there is nothing to cut out, and so no need to see single characters.
    is_regular = not references[rule_set.start]
    cutter = Cutter()
    automata: dict[str, RuleAutomaton] = {}
    inlined: dict[str, RuleAutomaton] = {}
    spacing: set[str] = set()
    for name in order:
        with located(place_of(name)):
            writer = _Writer(nullable, inlined, by_character=not is_regular)
            writer.write(rule_set.rules[name], writer.nfa.start, writer.nfa.end)
            rule = writer.nfa.determinized()
            if not is_regular:
                rule = loops.without_self_calls(name, cutter.at_brackets(name, rule))
            automata[name] = rule
            if _is_spacing(rule):
                spacing.add(name)
            elif _is_worth_inlining(name, rule):
                inlined[name] = rule

    for cycle in cycles(order, lambda name: _references(automata[name])):
        members = set(cycle)
        for name in cycle:
            with located(place_of(name)):
                automata[name] = cutter.round_recursion(name, automata[name], members)
    for cycle in cycles(order, lambda name: loops.first_references(automata[name])):
        group = {name: automata[name] for name in cycle}
        for name in cycle:
            with located(place_of(name)):
                automata[name] = loops.without_left_recursion(name, group)
    flatten(automata, spacing)
    return Rules(automata, rule_set.start, rule_set.start in nullable, spacing, {})


def _children(node: Expression) -> tuple[Expression, ...]:
    match node:
        case Sequence(parts) | Choice(parts):
            spend(len(parts))
            return parts
        case Repeat():
            return node.body, node.separator
    return ()


def _references(rule: RuleAutomaton) -> Iterator[str]:
    return (atom.name for atom in rule.atoms() if isinstance(atom, Reference))


def _is_spacing(rule: RuleAutomaton) -> bool:
    """Whether the rule repeats spaces and comments. Inlined, its `/` would merge with others."""
    space = charset.single(" ")
    return (
        len(rule.edges) > 2
        and not has_unmatched_brackets(rule)
        and not any(_references(rule))
        and any(
            (atom == Text(" ") or (isinstance(atom, Characters) and 0 < atom.chars < 2 * space))
            and rule.edges[target] == rule.edges[0]
            for atom, target in rule.edges[0].items()
        )
    )


def _is_worth_inlining(name: str, rule: RuleAutomaton) -> bool:
    size, references = sum(map(len, rule.edges)), set(_references(rule))
    if has_unmatched_brackets(rule):
        return size <= _SHORT_RULE_WITH_BRACKET and name not in references
    return size <= _SHORT_RULE and not references


def _nullable_rules(
    rule_set: RuleSet, order: list[str], references: dict[str, list[str]]
) -> set[str]:
    """The rules that can be empty. A leaf that is an automaton keeps its empty text to itself."""
    nullable: set[str] = set()

    def is_nullable(node: Expression) -> bool:
        spend(2)
        match node:
            case Sequence(parts):
                return all(map(is_nullable, parts))
            case Choice(options):
                return any(map(is_nullable, options))
            case Repeat(body, least, _, separator):
                return not least or (is_nullable(body) and (least == 1 or is_nullable(separator)))
            case Reference(name):
                return name in nullable
        return node == Text("")

    users: dict[str, list[str]] = {name: [] for name in order}
    for name in order:
        for used in references[name]:
            users[used].append(name)
    pending = dict.fromkeys(reversed(order))
    while pending:
        name, _ = pending.popitem()
        with located(place_of(name)):
            if name not in nullable and is_nullable(rule_set.rules[name]):
                nullable.add(name)
                pending |= dict.fromkeys(users[name])
    return nullable


class _Writer:
    """Thompson's construction."""

    def __init__(
        self, nullable: set[str], inlined: dict[str, RuleAutomaton], by_character: bool
    ) -> None:
        self._nullable, self._inlined, self._by_character = nullable, inlined, by_character
        self.nfa = RuleNFA()

    def write(self, node: Expression, source: int, target: int) -> None:
        """Adds no edge into `source` or out of `target`, which other nodes may share."""
        nfa = self.nfa
        spend(3)
        match node:
            case Text(""):
                nfa.add_epsilon(source, target)
            case Text(text) if self._by_character:
                for character in text[:-1]:
                    nfa.add_edge(source, Text(character), source := nfa.add_state())
                nfa.add_edge(source, Text(text[-1]), target)
            case Sequence(parts):
                for part in parts:
                    self.write(part, source, source := nfa.add_state())
                nfa.add_epsilon(source, target)
            case Choice(options):
                for option in options:
                    self.write(option, source, target)
            case Repeat():
                self._write_repeat(node, source, target)
            case Reference(name):
                if name in self._nullable:
                    nfa.add_epsilon(source, target)
                if name in self._inlined:
                    nfa.add_epsilon(source, nfa.include(self._inlined[name], target))
                else:
                    nfa.add_edge(source, node, target)
            case _:
                nfa.add_edge(source, node, target)

    def _write_repeat(self, node: Repeat, source: int, target: int) -> None:
        nfa = self.nfa
        if not node.least:
            nfa.add_epsilon(source, target)
        copies = max(node.least, 1) if node.most is None else node.most
        for count in range(1, copies + 1):
            before, after = nfa.add_state(), nfa.add_state()
            self.write(node.separator if count > 1 else Text(""), source, before)
            self.write(node.body, before, after)
            if count >= node.least:
                nfa.add_epsilon(after, target)
            if count == copies and node.most is None:
                self.write(node.separator, after, before)
            source = after
