"""The JSON Schema front end.

A schema is first brought to disjunctive normal form, one level of the value at a time. For

    {"type": ["integer", "array"], "minimum": 0, "items": {"$ref": "#"}, "not": {"maximum": 4}}

`keywords` reads the plain keywords as two `shapes`: Number(integer, >= 0) and Array(items: #). What
a shape says of its items or members stays unexpanded, as one of `terms`, so recursion is finite.
`solver` applies `not`, `allOf` and the like by intersecting and subtracting shapes. That leaves
Number(integer, > 4) alone, since every array satisfies `maximum`. `writer` then writes each shape
into the NFA, and asks the solver for the shapes of each term that it meets.

`loading` parses the input, `python_types` asks pydantic for a type's, and `document` resolves
references. `gemma` and `parameter_tags` write the syntaxes that some tool calls use in place of
JSON, `arguments` keeps the table of many tools small, and `parts` writes several schemas into one
NFA. `arrays` and `elements` are parts of the writer, and `key_order`, `sets` and `unions` write
keys in any order. `validation` judges a value by the same shapes.
"""

from collections.abc import Mapping
from typing import Any

from jaxkern.grammar._frontends import regex
from jaxkern.grammar._frontends.json_schema import keywords, python_types
from jaxkern.grammar._frontends.json_schema.document import Document
from jaxkern.grammar._frontends.json_schema.key_order import AnyOrder
from jaxkern.grammar._frontends.json_schema.solver import Solver
from jaxkern.grammar._frontends.json_schema.terms import ANYTHING
from jaxkern.grammar._frontends.json_schema.writer import Writer
from jaxkern.grammar._limits import GrammarError, cached, located, shown
from jaxkern.grammar._nfa import NFA
from jaxkern.grammar._regular import charset, unicode
from jaxkern.grammar._regular.languages import NO_TEXT, Language

_JSON_SPACE = charset.of(" \t\n\r")
# Where OpenAI, MCP and Anthropic put a tool's schema.
TOOL_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")
_WRAPPER_KEYS = (*TOOL_SCHEMA_KEYS, "schema")  # The last is a response format's.


def translate(
    schema: Any, whitespace: str, extra_properties: bool, lenient: bool, any_order: AnyOrder | None
) -> tuple[NFA, list[str]]:
    """The schema's NFA, and what to warn the user of."""
    writer = Writer(whitespace_language("from_json_schema", whitespace), extra_properties)
    writer.any_order = any_order
    document = Document(schema, lenient)
    solver, nfa = Solver(document), writer.nfa
    root = solver.term_of(document.root)
    writer.write(solver, root, nfa.start, nfa.end)
    messages = [f"{message}; it is dropped" for message in document.dropped]
    # `{}` and `true` are how to ask for any JSON on purpose.
    if root == ANYTHING and not messages and document.root.value not in ({}, True):
        messages.append(_constrains_nothing(document.root.value))
    return nfa, messages + writer.warnings


def _constrains_nothing(schema: Mapping[str, Any]) -> str:
    message = "the schema constrains nothing, so any JSON value is allowed"
    inner = [
        key
        for key, value in schema.items()
        if python_types.has_fields(value)
        or (isinstance(value, Mapping) and not keywords.ASSERTIONS.isdisjoint(value))
    ]
    likely = [key for key in inner if key in _WRAPPER_KEYS] or inner
    if len(likely) == 1:
        return f"{message}. Did you mean the schema under {shown(likely[0])}?"
    return f"{message}. Do its keys belong under 'properties'?" if likely else message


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
