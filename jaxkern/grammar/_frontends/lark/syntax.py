"""Checks a grammar's syntax tree, before Lark's loader sees it.

The loader keeps no positions, reads any file that is imported, and expands terminals without limit.
"""

import graphlib
import re
from typing import Any, TypeAlias

import lark
from lark import load_grammar

from jaxkern.grammar._frontends.notation import Source
from jaxkern.grammar._limits import LimitError, UnenforceableError, located, shown, spend

Tree: TypeAlias = Any  # A `lark.Tree`, whose children have the types that its `data` implies.

_LIBRARIES = ("common", "lark", "python", "unicode")
_LEXEME = re.compile(
    r"""(?://|\#)[^\n]*+ | "(?:[^"\\\n]|\\.)*+" | /(?:[^/\\]|\\[\s\S])*+/ | (["/]) | \w++ | \S""",
    re.VERBOSE,
)
_MAX_GROUP_DEPTH = 50  # Lark's loader recurses into groups.
_STEPS_PER_LEXEME = 60
_STEPS_PER_NODE = 12
_IMPORTED_SIZE = 100  # About that of the largest terminals in Lark's own grammars.


def checked_places(source: Source) -> dict[str, int]:
    """Where each name is last defined, or else where it is first used."""
    tree = _parse(source)
    places = {}
    for token in sorted(_names(tree), key=_position, reverse=True):
        places[str(token)] = _position(token)
    terminals: dict[str, list[Tree]] = {}
    for statement in tree.children:
        if statement.data in ("override", "extend"):
            (statement,) = statement.children
        if statement.data == "import":
            _check_import(source, statement.children[0])
        elif statement.data == "ignore":
            terminals.setdefault("%ignore", []).append(statement.children[0])
        elif statement.data in ("term", "rule"):
            name = statement.children[statement.data == "rule"]
            places[str(name)] = _position(name)
            if statement.data == "term":
                terminals.setdefault(str(name), []).append(statement.children[-1])
    _charge_for_terminals(source, terminals, places)
    return places


def _parse(source: Source) -> Tree:
    definition, previous, depth = "", "", 0
    for lexeme in _LEXEME.finditer(source.text):
        if lexeme[0] == ":":
            definition = f"{'terminal' if previous.isupper() else 'rule'} {shown(previous)}"
        elif lexeme[0].isidentifier():
            previous = lexeme[0]
        elif lexeme[1]:  # Lark's lexer can take exponential time to find this out.
            source.fail(f"this {lexeme[1]} is never closed", lexeme.start())
        depth += (lexeme[0] in "([{") - (lexeme[0] in ")]}")
        with located(definition):
            spend(_STEPS_PER_LEXEME + len(lexeme[0]) // 2)
            if depth > _MAX_GROUP_DEPTH:
                raise LimitError(f"groups nest past the limit of {_MAX_GROUP_DEPTH}")
    try:
        return load_grammar._get_parser().parse(source.text + "\n", "start")
    except lark.UnexpectedCharacters as error:
        source.fail(f"unexpected {error.char!r}", error.pos_in_stream or 0)
    except lark.UnexpectedToken as error:
        found = "end of the line" if error.token.type == "_NL" else shown(error.token.strip())
        source.fail(f"unexpected {found}", _position(error.token))


def _position(token: lark.Token) -> int:
    return token.start_pos or 0


def _tokens(tree: Tree) -> list[lark.Token]:
    return [c for node in tree.iter_subtrees() for c in node.children if isinstance(c, lark.Token)]


def _names(tree: Tree) -> list[lark.Token]:
    return [token for token in _tokens(tree) if token.type in ("RULE", "TERMINAL")]


def _check_import(source: Source, path: Tree) -> None:
    library = path.children[0]
    if path.data == "import_rel" or library not in _LIBRARIES or len(path.children) > 2:
        problem = (
            f"%import of {shown(str(library))} is not supported: only Lark's own grammars can be "
            f"imported ({', '.join(_LIBRARIES)}), so paste in what you need"
        )
        source.fail(problem, _position(library), UnenforceableError)


def _charge_for_terminals(
    source: Source, terminals: dict[str, list[Tree]], places: dict[str, int]
) -> None:
    """Spends what Lark will take to expand the terminals: `A: B B` is twice the size of `B`."""
    uses = {
        name: [str(used) for body in bodies for used in _names(body) if used in terminals]
        for name, bodies in terminals.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(uses).static_order())
    except graphlib.CycleError as error:
        name = error.args[1][0]
        source.fail(f"the terminal {shown(name)} is recursive, as only a rule may be", places[name])
    sizes: dict[str | int, int] = {}  # Of each terminal, and of each node by its id.

    def size_of(child: Tree | lark.Token) -> int:
        if not isinstance(child, lark.Token):
            return sizes[id(child)]
        return sizes.get(child, _IMPORTED_SIZE) if child.type == "TERMINAL" else len(child) // 4

    for name in order:
        with located(f"terminal {shown(name)}"):
            for body in terminals[name]:
                for node in body.iter_subtrees():
                    sizes[id(node)] = size = 1 + sum(map(size_of, node.children))
                    if node.data == "expansions":
                        spend(size * (_STEPS_PER_NODE if node is body else 1))
            sizes[name] = sum(map(size_of, terminals[name]))
