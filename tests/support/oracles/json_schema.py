"""An independent judge of JSON texts: `jsonschema`, mended where it departs from the drafts."""

import json
import re
from decimal import Decimal, localcontext

import pytest

jsonschema = pytest.importorskip("jsonschema")
_NEWEST = jsonschema.Draft202012Validator


def _search(pattern, text):
    """ECMA-262's meaning, for patterns whose only `$` and `.` are outside classes."""
    translated = re.sub(r"\\.|[$.]", lambda m: _ECMA.get(m[0], m[0]), pattern)
    return re.search(translated, text, re.ASCII)


_ECMA = {"$": r"\Z", ".": "[^\n\r\u2028\u2029]"}


def _pattern(validator, pattern, instance, schema):
    if isinstance(instance, str) and not _search(pattern, instance):
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")


def _validator(schema):
    base = jsonschema.validators.validator_for(schema, _NEWEST)
    # The draft says whether a whole float counts. The value itself may be past float64's range.
    is_integer = lambda _, x: base.TYPE_CHECKER.is_type(  # noqa: E731
        1.0 if isinstance(x, Decimal) and x == x.to_integral() else x, "integer"
    )
    checker = base.TYPE_CHECKER.redefine("integer", is_integer)
    keywords = {"pattern": _pattern}
    if base is jsonschema.Draft201909Validator:
        # Its own takes the keywords of an `additionalProperties` for the keys that it evaluates.
        keywords["unevaluatedProperties"] = _NEWEST.VALIDATORS["unevaluatedProperties"]
    extended = jsonschema.validators.extend(base, keywords, type_checker=checker)
    if isinstance(schema, dict):  # or a reference to the root would switch to the stock validator
        schema = {key: value for key, value in schema.items() if key != "$schema"}
    return extended(schema, format_checker=_NEWEST.FORMAT_CHECKER)


def _without_boolean_items(schema):
    """The validators of drafts 4 and 2019-09 can raise TypeError on one."""
    if isinstance(schema.get("items"), bool):
        schema["items"] = {} if schema["items"] else {"not": {}}
    return schema


class Judge:
    """A text is valid if it is so with exact numbers, and its bounds hold in float64 too."""

    def __init__(self, schema):
        self.text = json.dumps(schema)
        self.exact, self.floating = (
            _validator(json.loads(self.text, parse_float=kind, object_hook=_without_boolean_items))
            for kind in (Decimal, float)
        )

    def __call__(self, text):
        with localcontext(prec=2000):
            if not self.exact.is_valid(json.loads(text, parse_float=Decimal)):
                return False
        return "multipleOf" in self.text or self.floating.is_valid(json.loads(text))
