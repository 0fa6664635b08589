"""The JSON Schema front end.

A schema is first brought to disjunctive normal form, one level of the value at a time. For

    {"type": ["integer", "array"], "minimum": 0, "items": {"$ref": "#"}, "not": {"maximum": 4}}

`keywords` reads the plain keywords as two `shapes`: Number(integer, >= 0) and Array(items: #). What
a shape says of its items or members stays unexpanded, as one of `terms`, so recursion is finite.
`solver` applies `not`, `allOf` and the like by intersecting and subtracting shapes. That leaves
Number(integer, > 4) alone, since every array satisfies `maximum`. `writer` then writes each shape
into the NFA, and asks the solver for the shapes of each term that it meets.

`loading` parses the input, and `document` resolves its references. `gemma` and `parameter_tags`
write the syntaxes that some tool calls use in place of JSON, `arguments` keeps the table of many
tools small, and `parts` writes several schemas into one NFA. `validation` judges a value by the
same shapes.
"""

from typing import Any

from jaxkern.grammar._frontends import regex
from jaxkern.grammar._frontends.json_schema.document import Document
from jaxkern.grammar._frontends.json_schema.solver import Solver
from jaxkern.grammar._frontends.json_schema.writer import Writer
from jaxkern.grammar._limits import GrammarError, cached, located, shown
from jaxkern.grammar._nfa import NFA
from jaxkern.grammar._regular import charset, unicode
from jaxkern.grammar._regular.languages import NO_TEXT, Language

_JSON_SPACE = charset.of(" \t\n\r")


def translate(
    schema: Any, whitespace: str, extra_properties: bool, lenient: bool
) -> tuple[NFA, list[str]]:
    """The schema's NFA, and a message for each keyword that `lenient` dropped."""
    writer = Writer(whitespace_language("from_json_schema", whitespace), extra_properties)
    document = Document(schema, lenient)
    solver, nfa = Solver(document), writer.nfa
    writer.write(solver, solver.term_of(document.root), nfa.start, nfa.end)
    return nfa, list(document.dropped)


def whitespace_language(caller: str, whitespace: object) -> Language:
    if not isinstance(whitespace, str):
        raise TypeError(f"{caller}: whitespace must be a regex as a str, got {shown(whitespace)}")
    with located(f"{caller}: whitespace"):
        language = _spaces_of(whitespace)
    if not language:
        raise GrammarError(
            f"{caller}: whitespace must match only spaces, tabs and line ends, got "
            f"{shown(whitespace)}"
        )
    return language


@cached
def _spaces_of(whitespace: str) -> Language:
    """Empty if the regex matches anything else."""
    written = regex.full_match(whitespace)
    characters = {chars for moves in written.moves for chars, _ in moves}
    # `\s` is the natural way to ask for white space, so the members that JSON lacks are left out.
    if any(c & ~_JSON_SPACE and c & ~unicode.python_class("s") for c in characters):
        return NO_TEXT
    return written & Language([[(_JSON_SPACE, 0)]], [True])
