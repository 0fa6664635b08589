"""The JSON Schema front end.

`document` loads a schema and resolves its references. `keywords` reads a subschema as a union of
`shapes`, `solver` combines and subtracts those, and `writer` writes them into a network.
"""

import functools
from typing import Any

from jaxkern.grammar import _charset, _regex, _unicode
from jaxkern.grammar._language import Language
from jaxkern.grammar._limits import GrammarError
from jaxkern.grammar._network import Network
from jaxkern.grammar._schema.document import Document
from jaxkern.grammar._schema.solver import Solver
from jaxkern.grammar._schema.writer import Writer

_JSON_SPACE = _charset.of(" \t\n\r")


def translate(
    schema: Any, whitespace: str, extra_properties: bool, lenient: bool
) -> tuple[Network, list[str]]:
    """The schema's network, and a message for each keyword that `lenient` dropped."""
    if not isinstance(whitespace, str):
        raise TypeError(f"from_json_schema: whitespace must be a regex, got {whitespace!r}")
    document = Document(schema, lenient)
    writer = Writer(Solver(document), _gap(whitespace), extra_properties)
    return writer.write(document.root), list(document.dropped)


@functools.lru_cache(maxsize=16)
def _gap(whitespace: str) -> Language:
    written = _regex.full_match(whitespace)
    characters = [chars for moves in written.moves for chars, _ in moves]
    # `\s` is the natural way to ask for white space, so the members that JSON lacks are left out.
    gap = written & Language([[(_JSON_SPACE, 0)]], [True])
    if not gap or any(c & ~_JSON_SPACE and c & ~_unicode.python_class("s") for c in characters):
        raise GrammarError(
            "from_json_schema: whitespace must match only spaces, tabs and line ends, got "
            f"{whitespace!r}"
        )
    return gap
