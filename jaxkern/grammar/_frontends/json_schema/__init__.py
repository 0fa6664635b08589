"""The JSON Schema front end.

`document` loads a schema and resolves its references. `keywords` reads a subschema as a union of
`shapes`, `solver` combines and subtracts those, and `writer` writes them into an NFA.
"""

import functools
from typing import Any

from jaxkern.grammar._frontends import regex
from jaxkern.grammar._frontends.json_schema.document import Document
from jaxkern.grammar._frontends.json_schema.solver import Solver
from jaxkern.grammar._frontends.json_schema.writer import Writer
from jaxkern.grammar._limits import GrammarError
from jaxkern.grammar._nfa import NFA
from jaxkern.grammar._regular import charset, unicode
from jaxkern.grammar._regular.languages import Language

_JSON_SPACE = charset.of(" \t\n\r")


def translate(
    schema: Any, whitespace: str, extra_properties: bool, lenient: bool
) -> tuple[NFA, list[str]]:
    """The schema's NFA, and a message for each keyword that `lenient` dropped."""
    if not isinstance(whitespace, str):
        raise TypeError(f"from_json_schema: whitespace must be a regex, got {whitespace!r}")
    document = Document(schema, lenient)
    writer = Writer(Solver(document), _gap(whitespace), extra_properties)
    return writer.write(document.root), list(document.dropped)


@functools.lru_cache(maxsize=16)
def _gap(whitespace: str) -> Language:
    written = regex.full_match(whitespace)
    characters = [chars for moves in written.moves for chars, _ in moves]
    # `\s` is the natural way to ask for white space, so the members that JSON lacks are left out.
    gap = written & Language([[(_JSON_SPACE, 0)]], [True])
    if not gap or any(c & ~_JSON_SPACE and c & ~unicode.python_class("s") for c in characters):
        raise GrammarError(
            "from_json_schema: whitespace must match only spaces, tabs and line ends, got "
            f"{whitespace!r}"
        )
    return gap
