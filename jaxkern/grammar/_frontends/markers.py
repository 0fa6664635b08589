"""Finds the markers in a chat format's fixed text, which may be special tokens."""

import re

from jaxkern.grammar._ir import Expression, Marker, Sequence, Text

# As `<tool_call>`, `<|end|>` and `[ARGS]`. One that no token is named for is just its text.
MARKER = re.compile(r"(<[^<>=\s]{1,64}>|\[/?[A-Z_]{1,64}\])")


def with_markers(text: str) -> Expression:
    pieces = enumerate(MARKER.split(text))
    return Sequence(tuple((Marker if index % 2 else Text)(p) for index, p in pieces if p))
