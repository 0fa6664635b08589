"""Reads one call's arguments, in any of the syntaxes, and checks them against the tool's schema."""

import contextlib
import json
import re
from decimal import Decimal
from typing import Any, NoReturn

from jaxkern.grammar._frontends.json_schema import gemma, parameter_tags
from jaxkern.grammar._frontends.json_schema.document import Document
from jaxkern.grammar._frontends.json_schema.parts import only_objects
from jaxkern.grammar._frontends.json_schema.shapes import Object
from jaxkern.grammar._frontends.json_schema.solver import Solver
from jaxkern.grammar._frontends.json_schema.validation import Validator, as_floats
from jaxkern.grammar._limits import metered

_AS_IN_PYTHON = {"None": None, "True": True, "False": False}
_SPACE, _SCALAR = re.compile(gemma.SPACE), re.compile(gemma.SCALAR)
_PARAMETER = re.compile(
    f"{parameter_tags.OPEN}((?>.*?>\n))((?>.*?\n{parameter_tags.CLOSE}))\n", re.DOTALL
)


class Mismatch(Exception):
    """The text is not a reply. Where it has several readings, the one that got furthest is told."""

    def __init__(self, position: int, problem: str) -> None:
        self.position, self.problem = position, problem


def read(syntax: str, name: str, schema: Any, text: str, start: int) -> tuple[dict[str, Any], int]:
    """The arguments that start there, and the position after them."""
    with metered():
        # What a lenient grammar dropped, it may have broken.
        solver = Solver(Document(schema, lenient=True))
        root, validator = only_objects(solver.term_of(solver.document.root)), Validator(solver)
        try:
            if syntax == "xml":
                texts, end = _read_parameters(text, start)
                shapes = [shape for shape in solver.shapes_of(root) if isinstance(shape, Object)]
                shapes.sort(key=lambda shape: len(texts.keys() - shape.named.keys()))
                readings = [_typed(texts, shape, validator) for shape in shapes] or [texts]
            else:
                value, end = (_read_gemma if syntax == "gemma" else _read_json)(text, start)
                readings = [value]
            for reading in readings:
                if not validator.fault(root, reading):
                    return as_floats(reading), end
        except RecursionError:
            raise Mismatch(start, "the arguments nest too deeply") from None
        fault = validator.fault(root, readings[0])
    raise Mismatch(end, f"the arguments of {name!r} break its schema: {fault}")


def _exact(numeral: str) -> Decimal:
    if len(numeral.lower().partition("e")[2].lstrip("+-")) > 3:
        raise ValueError("an exponent has over three digits")
    return Decimal(numeral)


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON number")


# `int` refuses a text of thousands of digits, which a grammar allows.
_DECODER = json.JSONDecoder(
    parse_float=_exact, parse_int=lambda digits: int(Decimal(digits)), parse_constant=_refuse
)


def _read_json(text: str, start: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").lower()
        raise Mismatch(error.pos, f"the arguments are not JSON: {problem}") from None
    except ValueError as error:
        raise Mismatch(start, f"the arguments are not JSON: {error}") from None


def _read_gemma(text: str, start: int) -> tuple[Any, int]:
    if text.startswith(gemma.QUOTE, start):
        opened = start + len(gemma.QUOTE)
        closed = text.find(gemma.QUOTE, opened)
        if closed < 0:
            raise Mismatch(start, "a string is not closed")
        return text[opened:closed], closed + len(gemma.QUOTE)
    if scalar := _SCALAR.match(text, start):
        return (None, scalar.end()) if scalar[0] == "None" else _read_json(text, start)
    if not text.startswith(("[", "{"), start):
        raise Mismatch(start, "expected a value")
    closer = "]" if text[start] == "[" else "}"
    members: dict[Any, Any] = {}
    at = _after_space(text, start + 1)
    while not text.startswith(closer, at):
        if members:
            at = _after_mark(text, at, ",")
        key, at = (len(members), at) if closer == "]" else _read_gemma_key(text, at)
        members[key], at = _read_gemma(text, at)
        at = _after_space(text, at)
    return [*members.values()] if closer == "]" else members, at + 1


def _read_gemma_key(text: str, start: int) -> tuple[Any, int]:
    """The key, and the position of its value."""
    if text.startswith(gemma.QUOTE, start):
        key, end = _read_gemma(text, start)
        return key, _after_mark(text, _after_space(text, end), ":")
    if bare := gemma.BARE_KEY.match(text, start):
        return bare[1], bare.end()
    raise Mismatch(start, "expected a key and its value")


def _after_mark(text: str, start: int, mark: str) -> int:
    if not text.startswith(mark, start):
        raise Mismatch(start, f"expected {mark!r}")
    return _after_space(text, start + 1)


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def _read_parameters(text: str, at: int) -> tuple[dict[str, str], int]:
    """The text of each parameter."""
    texts = {}
    while text.startswith(parameter_tags.OPEN, at):
        tag = _PARAMETER.match(text, at)
        if not tag:
            raise Mismatch(at, "a parameter is not closed")
        texts[tag[1].removesuffix(">\n")] = tag[2].removesuffix(f"\n{parameter_tags.CLOSE}")
        at = tag.end()
    return texts, at


def _typed(texts: dict[str, str], shape: Object, validator: Validator) -> dict[str, Any]:
    """Only the schema can say whether a tag holds the number 1 or the string "1"."""

    def faults(name: str, value: Any) -> tuple[bool, int]:
        unmet = (validator.fault(some.term, value) for some in shape.contains if some.covers(name))
        return bool(validator.fault(shape.member(name), value)), sum(map(bool, unmet))

    return {
        name: min(_meanings(text), key=lambda value: faults(name, value))
        for name, text in texts.items()
    }


def _meanings(text: str) -> list[Any]:
    if text in _AS_IN_PYTHON:
        return [_AS_IN_PYTHON[text], text]
    with contextlib.suppress(Mismatch, RecursionError):
        value, end = _read_json(text, 0)
        if end == len(text) and not isinstance(value, str):
            return [value, text]
    return [text]
