"""Has the `lark` package read a grammar, and turns its rules into the rule IR.

Lark resolves imports, `%override` and `%extend`, and writes the regex of each terminal. Its last
step, to BNF, is left out, since it doubles a rule for each optional part.
"""

import re
from collections.abc import Mapping
from typing import NoReturn

import lark
from lark import load_grammar
from lark.grammar import Symbol
from lark.lexer import Pattern, PatternStr

from jaxkern.grammar import _ir as ir
from jaxkern.grammar._frontends import regex
from jaxkern.grammar._frontends.lark import syntax
from jaxkern.grammar._frontends.lark.syntax import Tree
from jaxkern.grammar._frontends.lark.terminals import Case, cases_of
from jaxkern.grammar._frontends.notation import REPEATS, Source, check_start, one_of
from jaxkern.grammar._frontends.regex.tree import width
from jaxkern.grammar._limits import (
    GrammarError,
    LimitError,
    UnenforceableError,
    located,
    shown,
    spend,
)
from jaxkern.grammar._regular import languages

# Besides its own errors, Lark lets these out for a malformed grammar.
_LARK_ERRORS = (lark.LarkError, AssertionError, AttributeError, ImportError, TypeError, ValueError)


def load(
    source: Source, start: str
) -> tuple[dict[str, ir.Expression], dict[str, list[Case]], list[Case]]:
    """The rules and the terminals that `start` uses, and the ignored terminals."""
    loader = _Loader(source)
    check_start(start, loader.definitions)
    loader.use(start, [])
    return loader.read_rules(), loader.terminals, loader.read_ignored()


class _Loader:
    def __init__(self, source: Source) -> None:
        self._source, self._places = source, syntax.checked_places(source)
        try:
            grammar, _ = load_grammar.load_grammar(source.text, "<string>", [], False)
        except _LARK_ERRORS as error:
            # The message names what is wrong, in quotes or else at its end.
            words = re.findall(r"'(\w+)'", str(error)) + re.findall(r"\w+", str(error))[::-1]
            self._fail(str(error) or "Lark cannot load this", *words)
        self.definitions = {
            str(name): (params, tree) for name, params, tree, _ in grammar.rule_defs
        }
        self._terminal_trees = {str(name): tree for name, (tree, _) in grammar.term_defs}
        self._ignored = grammar.ignore
        self.terminals: dict[str, list[Case]] = {}
        self._used: set[str] = set()
        self._pending: list[tuple[str, str, list[str]]] = []
        self._current = ""

    def _fail(
        self, problem: str, *near: str | lark.Token, error: type[GrammarError] = GrammarError
    ) -> NoReturn:
        """Raises at the first of `near` that has a place: a token of the text, or a name in it."""
        places = (getattr(name, "start_pos", self._places.get(name)) for name in near)
        self._source.fail(problem, next((at for at in places if at is not None), 0), error)

    def use(self, name: str, arguments: list[str]) -> str:
        """The name of a rule, or of a template's instance, which is then read in its turn."""
        if name not in self.definitions or len(self.definitions[name][0]) != len(arguments):
            self._fail(
                f"{shown(name)} does not take {len(arguments)} arguments", self._current, name
            )
        instance = f"{name}{{{', '.join(arguments)}}}" if arguments else name
        spend(len(instance) // 16)
        if instance not in self._used:
            self._used.add(instance)
            self._pending.append((instance, name, arguments))
        return instance

    def read_rules(self) -> dict[str, ir.Expression]:
        rules = {}
        for instance, name, arguments in self._pending:
            self._current, (params, tree) = name, self.definitions[name]
            with located(f"rule {shown(name)}"):
                bound = dict(zip(params, arguments, strict=True))
                rules[instance] = self._expression(self._defined(name, tree), bound)
        return rules

    def read_ignored(self) -> list[Case]:
        cases = []
        for name in dict.fromkeys(self._ignored):
            tree = self._defined(name, self._terminal_trees[name])
            cases += self._cases("%ignore" if name.startswith("__") else name, tree, ignored=True)
        return cases

    def _defined(self, name: str, tree: Tree | None) -> Tree:
        if tree is None:
            problem = f"{shown(name)} is only named by %declare, so it has no text to generate"
            self._fail(problem, name, error=UnenforceableError)
        return tree

    def _expression(self, tree: Tree, bound: Mapping[str, str]) -> ir.Expression:
        spend(4)
        if tree.data == "value":
            name = self._name(tree, bound)
            if name in self.definitions:
                self.use(name, [])
            elif name in self._terminal_trees and name not in self.terminals:
                body = self._defined(name, self._terminal_trees[name])
                self.terminals[name] = self._cases(name, body, ignored=False)
            return ir.Reference(name)
        if tree.data == "expansion":
            return ir.Sequence(tuple([self._expression(part, bound) for part in tree.children]))
        if tree.data == "expansions":
            return one_of([self._expression(option, bound) for option in tree.children])
        body = self._expression(tree.children[0], bound)
        if tree.data == "alias":
            return body
        if tree.data == "maybe":
            return ir.Repeat(body, 0, 1)
        _, mark, *counts = tree.children
        if not counts:
            return ir.Repeat(body, *REPEATS[mark])
        if max(map(len, counts)) > 20 or not 0 <= int(counts[0]) <= int(counts[-1]):
            self._fail(f"bad repeat count {shown('..'.join(counts))}", mark)
        return ir.Repeat(body, int(counts[0]), int(counts[-1]))

    def _name(self, value: Tree, bound: Mapping[str, str]) -> str:
        """What a symbol, a use of a template or a literal is called among rules and terminals."""
        (item,) = value.children
        if isinstance(item, Symbol):
            return bound.get(item.name, str(item.name))
        if item.data == "template_usage":
            template, *arguments = item.children
            name = bound.get(template.name, str(template.name))
            return self.use(name, [self._name(argument, bound) for argument in arguments])
        name = "..".join(item.children)
        self._terminal_trees.setdefault(name, value)
        return name

    def _cases(self, name: str, tree: Tree, *, ignored: bool) -> list[Case]:
        literals = tree.scan_values(lambda value: isinstance(value, lark.Token))
        # A token of an imported terminal has its place in another text.
        own = (t for t in literals if self._source.text.startswith(t, t.start_pos))
        near, what = (name, *own), f"terminal {shown(name)}"
        try:
            with located(what):
                pattern = _pattern(tree)
                if isinstance(pattern, PatternStr) and pattern.value and not pattern.flags:
                    return [Case(languages.one_of([pattern.value]))]
                parsed = regex.parse(pattern.to_regexp(), ecma=False)
                if width(parsed.tree)[0] == 0:
                    raise GrammarError("it may be empty, which Lark's Earley parser does not allow")
                with parsed.blamed():
                    return cases_of(parsed.tree, ignored=ignored)
        except LimitError:
            raise
        except GrammarError as error:
            self._fail(f"{what}: {error}", *near, error=type(error))


def _pattern(tree: Tree) -> Pattern:
    spend(100)
    to_pattern = load_grammar.PrepareLiterals() * load_grammar.TerminalTreeToPattern()
    try:
        return to_pattern.transform(load_grammar.nr_deepcopy_tree(tree))
    except lark.exceptions.VisitError as error:
        if isinstance(error.orig_exc, RecursionError):
            raise error.orig_exc from None
        raise GrammarError(str(error.orig_exc) or "a range needs single characters") from None
    except _LARK_ERRORS as error:
        raise GrammarError(str(error)) from None
