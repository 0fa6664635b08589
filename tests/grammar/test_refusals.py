"""Schemas that are malformed, cannot be enforced or match nothing, and input past the limits."""

import functools
import re

import pytest

from jaxkern import Grammar, GrammarError
from support.time_limit import processor_seconds


def at_property(schema):
    return {"type": "object", "properties": {"a/b": schema}}


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"uniqueItems": True}, "uniqueItems"),
        ({"pattern": "^(?!x)"}, "pattern"),
        ({"patternProperties": {"(a)\\1": {}}}, "patternProperties"),
        ({"format": "regex"}, "format"),
        ({"multipleOf": 1234567}, "multipleOf"),
        ({"contains": {}, "maxContains": 2}, "maxContains"),
        ({"minProperties": 2}, "minProperties"),
        ({"anyOf": [{}], "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"$dynamicRef": "#node"}, "$dynamicRef"),
        ({"$ref": "https://example.com/other.json"}, "$ref"),
        ({"$ref": "other.json#/a"}, "$ref"),
    ],
)
def test_an_unenforceable_keyword_is_refused_or_dropped(schema, keyword):
    message = re.escape(f"#/properties/a~1b/{keyword}") + ".* cannot be enforced"
    with pytest.raises(GrammarError, match=message):
        Grammar.from_json_schema(at_property(schema))
    with pytest.warns(UserWarning, match=message):
        grammar = Grammar.from_json_schema(at_property(schema), lenient=True)
    assert grammar.matches('{"a/b":[1,1]}')
    assert not grammar.matches("[]")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (5, ": a schema must be"),
        ({"type": "float"}, "/type: must be one or more of"),
        ({"required": True}, "/required: must be a list of names"),
        ({"minLength": -1}, "/minLength: must be a whole number"),
        ({"maximum": "1"}, "/maximum: must be a number"),
        ({"maximum": float("nan")}, "/maximum: must be a number"),
        ({"multipleOf": 0}, "/multipleOf: must be above 0"),
        ({"enum": "abc"}, "/enum: must be an array"),
        ({"const": {1, 2}}, "/const: must hold JSON values"),
        ({"anyOf": {}}, "/anyOf: must be an array"),
        ({"pattern": "a("}, "/pattern: missing.*position 1"),
        ({"$ref": "#/$defs/gone"}, r"/\$ref: the schema has nothing at"),
        ({"$ref": "#/properties/a~1b"}, r"/\$ref: refers to itself"),
        ({"not": {"$ref": "#/properties/a~1b"}}, ": refers to itself"),
    ],
)
def test_a_malformed_schema_is_named_by_pointer(schema, message):
    with pytest.raises(GrammarError, match=f"#/properties/a~1b{message}"):
        Grammar.from_json_schema(at_property(schema), lenient=True)


@pytest.mark.parametrize(
    "schema",
    [
        False,
        {"enum": []},
        {"type": "integer", "minimum": 0.2, "maximum": 0.8},
        {"type": "string", "format": "uuid", "maxLength": 35},
        {"oneOf": [{"type": "string"}, {"type": "string"}]},
        {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]},
    ],
)
def test_a_schema_that_nothing_satisfies_says_so(schema):
    with pytest.raises(GrammarError, match="nothing satisfies"):
        Grammar.from_json_schema(schema)


@pytest.mark.parametrize(
    ("schema", "options", "error", "message"),
    [
        ('{"type":\n}', {}, GrammarError, "line 2 column 1"),
        ("schema.json", {}, GrammarError, "pass a file as a Path"),
        (b'{"a": "\xff"}', {}, GrammarError, "not valid JSON"),
        (None, {}, TypeError, "schema must be"),
        ({"properties": {1: {}}}, {}, GrammarError, "keys must be strings"),
        ({}, {"whitespace": "x?"}, GrammarError, "whitespace must match only"),
        ({}, {"whitespace": None}, TypeError, "whitespace"),
    ],
)
def test_bad_arguments(schema, options, error, message):
    with pytest.raises(error, match=message):
        Grammar.from_json_schema(schema, **options)


def nested_arrays(depth, **keywords):
    wrap = lambda inner, _: {"type": "array", "items": inner, **keywords}  # noqa: E731
    return functools.reduce(wrap, range(depth), {})


def from_here_on(code_point):
    return f"[{chr(code_point)}-\U0010ffff]"


def doubling(times):
    pair = lambda n: {key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}  # noqa: E731
    levels = {
        str(n): {"type": "object", "properties": pair(n), "required": ["a", "b"]}
        for n in range(times)
    }
    return {"$ref": "#/$defs/0", "$defs": levels | {str(times): {"type": "null"}}}


@pytest.mark.parametrize(
    "build",
    [
        lambda: Grammar.from_regex("(a|b)*a(a|b){40}"),
        lambda: Grammar.from_regex("(a{1000}){1000}"),
        lambda: Grammar.from_regex(r"([\w\U0010fff0]{1000}){1000}"),
        lambda: Grammar.from_regex(r"((|bb.\B){0,90}){90,}"),
        lambda: Grammar.from_regex("(" * 10_000 + ")" * 10_000),
        lambda: Grammar.from_regex("a{" + "9" * 5000 + "}"),
        lambda: Grammar.from_regex("(?i)" + "".join(map(from_here_on, range(0x20000, 0x28000)))),
        lambda: Grammar.from_json_schema(
            {"allOf": [{"not": {"multipleOf": step}} for step in range(2, 1000)]}
        ),
        lambda: Grammar.from_json_schema(doubling(40)),
        lambda: Grammar.from_json_schema(nested_arrays(10_000)),
        lambda: Grammar.from_json_schema('{"items":' * 10_000 + "{}" + "}" * 10_000),
        lambda: Grammar.from_json_schema(nested_arrays(50, minItems=1)),
        lambda: Grammar.from_json_schema({"minLength": 10**9}),
        lambda: Grammar.from_json_schema({"minLength": 10**5000}),
    ],
)
def test_input_past_a_limit_is_refused(build):
    # The clock is only there to end a hang: the fuzzers hold refusals to a tighter limit.
    with processor_seconds(15), pytest.raises(GrammarError, match="limit"):
        build()


def test_many_ranges_to_avoid_are_refused_in_time():
    ranges = [{"minimum": n * 1.37, "maximum": n * 1.37 + 1} for n in range(5000)]
    with processor_seconds(15), pytest.raises(GrammarError, match=r"limit|512 cases"):
        Grammar.from_json_schema({"not": {"anyOf": ranges}})
