"""Python writes the tables, the rows and the token index with the layout that C++ reads."""

import pytest

from jaxkern import Status, _cpu
from jaxkern._guide import row, token_index
from jaxkern.grammar import _limits, _nfa, _table
from jaxkern.grammar._passes import distances


def constants_of(module):
    """All its public integers, so that a new one fails here until C++ has it too."""
    return {
        name: value
        for name, value in vars(module).items()
        if name.isupper() and not name.startswith("_") and isinstance(value, int)
    }


LIMITS = {
    "FREE_DEPTH": _limits.FREE_DEPTH,
    "MAX_DEPTH": _limits.MAX_DEPTH,
    "NEVER": distances.NEVER,
    "FIRST_SPECIAL_SYMBOL": _nfa.BYTES.bit_length(),
}
IN_PYTHON = {
    "table": constants_of(_table),
    "row": constants_of(row),
    "token_index": constants_of(token_index),
    "status": {status.name: status.value for status in Status},
    "limits": LIMITS,
}


@pytest.mark.parametrize("part", sorted({*IN_PYTHON, *_cpu.guide_layout()}))
def test_python_and_cpp_agree(part):
    in_cpp = _cpu.guide_layout()[part]
    # A module may import a limit, to compute its own constants from.
    own = {name: v for name, v in IN_PYTHON[part].items() if name in in_cpp or name not in LIMITS}
    assert own == in_cpp
