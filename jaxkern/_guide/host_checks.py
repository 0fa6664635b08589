"""Checks of the numbers that `Vocabulary` and `Guide` read on the host."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax

# These can be iterated, and some of them yield ints, but they hold text and not token ids.
TEXT_TYPES = (str, bytes, bytearray, memoryview)


def whole_number(op: str, name: str, value: Any) -> int:
    """A Python or NumPy integer, or a concrete integer scalar. A bool is not one."""
    shape = getattr(value, "shape", None)
    if shape == ():
        value = _to_python(op, name, value)
    if shape or isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{op}: {name} must be a static int, got {value!r}")
    return operator.index(value)


def token_ids(op: str, name: str, value: Any) -> Iterator[int]:
    """The ids in `value`: one id, an array, or any nesting of them."""
    if isinstance(value, TEXT_TYPES):
        raise TypeError(
            f"{op}: {name} must hold token ids, got the text {value!r}; the tokenizer has its ids"
        )
    value = _to_python(op, name, value)
    if isinstance(value, Iterable):
        for item in value:
            yield from [item] if type(item) is int else token_ids(op, name, item)
    else:
        yield whole_number(op, f"each of {name}", value)


def _to_python(op: str, name: str, value: Any) -> Any:
    """The contents of a NumPy, JAX or torch array. Any other value stays as it is."""
    if isinstance(value, jax.core.Tracer):
        wanted = "hold static ints" if value.shape else "be a static int"
        raise TypeError(f"{op}: {name} must {wanted}, got a traced value")
    return value.tolist() if hasattr(value, "tolist") else value
