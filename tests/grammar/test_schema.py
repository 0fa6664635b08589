"""What a JSON Schema's grammar accepts."""

import codecs
import datetime
import enum
import json
import random
import uuid
from typing import Annotated, Literal

import numpy as np
import pytest

from jaxkern import Grammar, GrammarError

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
TREE = {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}


def tagged(tag, **properties):
    return {"properties": {"tag": {"const": tag}, **properties}}


def check(grammar, valid, invalid):
    assert [text for text in valid + invalid if grammar.matches(text)] == valid


# A schema, values that it accepts, and values that it refuses.
CASES = {
    "anything": (True, [None, -1.5e-7, "é\n😀", [{"a": [[]]}]], []),
    "types": ({"type": ["integer", "null"]}, [0, -12, None], [1.5, "1", True]),
    "enum": (
        {"enum": ["a.*", 1, 0.5, None, [1, {"k": "é"}]]},
        ["a.*", 1, 1.0, 0.5, None, [1, {"k": "é"}]],
        ["ab", True, [1]],
    ),
    "enum and more": ({"enum": ["a", "bb", 3], "type": "string", "minLength": 2}, ["bb"], ["a", 3]),
    "lengths": ({"minLength": 2, "maxLength": 3}, ["😀é", 'a"\n'], ["😀", "abcd"]),
    "large length": ({"maxLength": 262144}, ["a" * 262144], ["a" * 262145]),
    "length and pattern": (
        {"pattern": "^(ab)+$", "minLength": 3, "maxLength": 5},
        ["abab"],
        ["ab", "ababab"],
    ),
    "length of wide characters": ({"pattern": "^(ab|😀)$", "maxLength": 1}, ["😀"], ["ab"]),
    "item counts": (
        {"items": INTEGER, "minItems": 2, "maxItems": 10**5},
        [[1, 2], [0] * 10**5],
        [[1], [0] * (10**5 + 1)],
    ),
    "prefixItems": (
        {"prefixItems": [INTEGER, STRING], "items": False},
        [[], [1], [1, ""]],
        [[""], [1, "", 1]],
    ),
    "old items": (
        DRAFT_4 | {"items": [INTEGER], "additionalItems": STRING},
        [[1, "", ""]],
        [[1, 1]],
    ),
    "contains": ({"contains": STRING}, [[1, "", 2]], [[], [1]]),
    "uniqueItems": (
        {"items": {"enum": ["a", 1, 1.0]}, "uniqueItems": True},
        [[1, "a"], []],
        [[1, 1.0], ["a", 1, "a"]],
    ),
    "required": (
        {"properties": {"a": INTEGER, "b": STRING}, "required": ["b", "c"]},
        [{"b": "", "c": 0}, {"a": 1, "b": "", "c": []}],
        [{"a": 1, "b": ""}, {"b": 1, "c": 0}],
    ),
    "patternProperties": (
        {
            "patternProperties": {"^a": {"minimum": 1}, "z$": {"maximum": 2}},
            "additionalProperties": STRING,
        },
        [{"a": 5, "z": -5, "az": 2, "other": ""}],
        [{"az": 5}, {"other": 1}],
    ),
    "propertyNames": ({"propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    "propertyNames with a format": (
        {"propertyNames": {"format": "date"}},
        [{"2024-02-29": 1}],
        [{"2023-02-29": 1}, {"a": 1}],
    ),
    # A quoted local part is valid and is never written, so it is on neither side.
    "propertyNames with a format, negated": (
        {"not": {"propertyNames": {"format": "email"}}},
        [{"a": 1}],
        [{"a@b.c": 1}, {'"a b"@c.d': 1}],
    ),
    "uniqueItems in a range": (
        {"items": INTEGER | {"minimum": 1, "exclusiveMaximum": 6}, "uniqueItems": True},
        [[5, 1, 3, 2, 4], []],
        [[1, 2, 1], [6], [0]],
    ),
    "property counts": (
        {"minProperties": 1, "maxProperties": 2},
        [{"a": 1}, {"a": 1, "b": 2}],
        [{}, {"a": 1, "b": 2, "c": 3}],
    ),
    "dependencies": (
        DRAFT_7
        | {
            "properties": {"a": {}, "b": {}},
            "dependencies": {"a": ["b"], "b": {"properties": {"b": INTEGER}}},
        },
        [{}, {"a": 0, "b": 0}],
        [{"a": 0}, {"b": ""}],
    ),
    "unevaluated": (
        {"allOf": [{"properties": {"a": INTEGER}}], "unevaluatedProperties": False},
        [{"a": 1}],
        [{"a": 1, "b": 1}],
    ),
    "recursion": (TREE, [[], [[[], []], []]], [[[], [], []], [1]]),
    "overlapping oneOf": ({"oneOf": [INTEGER, {"minimum": 2}]}, [1, 2.5, "a"], [2, 1.5]),
    "oneOf by required": (
        {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "oneOf by tag": (
        {"required": ["tag"], "oneOf": [tagged(1, x=INTEGER), tagged(2, x=STRING)]},
        [{"tag": 1, "x": 0}, {"tag": 2, "x": ""}],
        [{"tag": 1, "x": ""}],
    ),
    "anyOf decided late": (
        {
            "anyOf": [
                {"prefixItems": [{"maxLength": 1}, INTEGER]},
                {"prefixItems": [{"maxLength": 3}, STRING]},
            ]
        },
        [["a", 1], ["a", ""], ["abc", ""]],
        [["ab", 1], ["abcd", ""]],
    ),
    "ambiguous recursion": (
        {
            "anyOf": [{"$ref": "#/$defs/t"}, {"type": "array"}],
            "$defs": {
                "t": {
                    "type": "array",
                    "prefixItems": [{"anyOf": [{"$ref": "#/$defs/t"}, INTEGER]}, STRING],
                    "minItems": 2,
                }
            },
        },
        [[[[1, ""], ""], 2]],
        [1],
    ),
    "not": ({"type": "string", "not": {"enum": ["", "no"]}}, ["n", "non"], ["", "no"]),
    "if": (
        {"if": {"minimum": 10}, "then": {"multipleOf": 10}, "else": INTEGER},
        [9, 20],
        [11, 0.5],
    ),
    "anchors and ids": (
        {
            "$id": "https://example.com/root",
            "prefixItems": [{"$ref": "#word"}, {"$ref": "inner#/$defs/a~1b%25"}],
            "$defs": {
                "w": {"$anchor": "word", **STRING},
                "i": {"$id": "inner", "$defs": {"a/b%": {"$ref": "#/$defs/n"}, "n": INTEGER}},
            },
        },
        [["", 1]],
        [[1], ["", ""]],
    ),
    "beside $ref": ({"$ref": "#/$defs/n", "minimum": 1, "$defs": {"n": INTEGER}}, [1], [0]),
    "beside an old $ref": (
        DRAFT_7 | {"$ref": "#/definitions/n", "minimum": 1, "definitions": {"n": INTEGER}},
        [0],
        [""],
    ),
    "a later draft's keyword": (
        DRAFT_4 | {"properties": {"a": {"const": 1}, "b": {"not": {"const": 1, **INTEGER}}}},
        [{"a": 1, "b": ""}],
        [{"a": 2}, {"b": 2}],
    ),
    "a later draft's bound, negated": (
        DRAFT_4 | {"not": {"type": "number", "exclusiveMaximum": 0}},
        [""],
        [-1, 0],
    ),
    "a later draft's prefix, unevaluated": (
        {
            "$schema": "https://json-schema.org/draft/2019-09/schema",
            "prefixItems": [{}],
            "unevaluatedItems": INTEGER,
        },
        [[1, 2]],
        [["", 2]],
    ),
    "old exclusive bound": (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
    "annotations": ({"type": "integer", "format": "int32", "x-vendor": {"not": {}}}, [2**40], [""]),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES.values(), ids=CASES)
def test_keywords(schema, valid, invalid):
    grammar = Grammar.from_json_schema(schema, extra_properties=True)
    check(grammar, [*map(json.dumps, valid)], [*map(json.dumps, invalid)])


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date", ["2000-02-29", "2024-12-31"], ["1900-02-29", "2023-04-31", "0000-01-01"]),
        ("time", ["23:59:59.5+01:00", "00:00:00Z"], ["24:00:00Z", "12:00:00"]),
        ("date-time", ["2024-02-29T12:00:00Z"], ["2024-02-29 12:00:00Z"]),
        ("duration", ["P1Y2M3DT4H5M6S", "P2W", "PT1M"], ["P", "PT", "P1S"]),
        ("uuid", [str(uuid.UUID(int=2**100))], ["0" * 32]),
        ("email", ["a.b+c@example.com"], ["a..b@example.com", "a@", "a@-b"]),
        ("hostname", ["a-1.example", "a" * 63], ["a" * 64, "a-", "a..b", "a." * 127 + "a"]),
        ("ipv4", ["192.0.2.255"], ["192.0.2.256", "192.0.02.1"]),
        ("ipv6", ["::", "2001:db8::1", "::ffff:192.0.2.1", "1:2:3:4:5:6:7:8"], ["1::2::3", ":1"]),
        ("uri", ["https://u@[::1]:80/a%20b?q#f", "urn:a:b"], ["/a", "a:b c", "a:%zz"]),
        ("uri-reference", ["", "../a?b", "//host", "a:b"], ["a b", "1:b"]),
        ("uri-template", ["/a/{b,c*}{?d:3}"], ["{a"]),
        ("json-pointer", ["", "/a~1b/"], ["a", "/~2"]),
    ],
)
def test_formats(name, valid, invalid):
    grammar = Grammar.from_json_schema({"format": name})
    check(grammar, [*map(json.dumps, valid)], [*map(json.dumps, invalid)])


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({}, ["-0", "1E+2", "0.10"], ["01", "1.", ".5", "+1", "1e", "NaN"]),
        (
            {"exclusiveMinimum": 0},
            ["0.001", "1e-07", "2.5e+20"],
            ["0", "-0.0", f"0.{'0' * 400}1", "1e-400"],
        ),
        ({"exclusiveMaximum": 1}, ["0.9999999999999999"], ["0.99999999999999999", "1.0", "1e0"]),
        (
            {"minimum": -2.5, "maximum": 0.1},
            ["-2.50", "0.1", "0"],
            ["-2.51", "0.10000000000000000001"],
        ),
        ({"maximum": 2**63 - 1}, [str(2**63 - 1)], [str(2**63), f"{2**63 - 1}.0"]),
        ({"maximum": 1e23}, [str(int(1e23))], [str(10**23)]),
        ({"const": 1e23}, ["1e+23"], [str(10**23)]),
        ({"minimum": 1e23, "maximum": 1e23}, ["1e+23"], [str(10**23)]),
        (DRAFT_4 | INTEGER | {"enum": [1, 1e23]}, ["1"], ["1e+23", str(10**23)]),
        ({"const": 10**23}, [str(10**23)], ["1e+23"]),
        ({"multipleOf": 0.01}, ["19.99", "-3", "0.070"], ["0.001"]),
        ({"multipleOf": 1024}, ["0", "3072", "1073741824"], ["512", "1000", "1025"]),
        ({"multipleOf": 3600}, ["0", "-7200", "36000.0"], ["360", "1800", "3600.5"]),
        (DRAFT_4 | {"oneOf": [{"multipleOf": 2}, {"not": INTEGER}]}, ["2", "2.5"], ["2.0", "3"]),
        ({"not": INTEGER}, ["1.5"], ["1", "1.0", "1e2", "1.00000000000000000001"]),
    ],
)
def test_numbers_hold_as_decimals_and_as_floats(schema, valid, invalid):
    check(Grammar.from_json_schema(schema), valid, invalid)


@pytest.mark.parametrize("whole", [np.uint8, np.int32, np.int64])
def test_numpy_integers_are_whole_numbers(whole):
    one, two, nine = whole(1), whole(2), whole(9)
    for schema, valid, invalid in [
        ({"minimum": two, "exclusiveMaximum": nine, "multipleOf": two}, ["2", "8"], ["0", "3"]),
        ({"minLength": one, "maxLength": two}, ['"a"'], ['""', '"abc"']),
        ({"minItems": one, "maxItems": two}, ["[1]"], ["[]", "[1,2,3]"]),
        ({"minProperties": one, "maxProperties": one}, ['{"a":1}'], ["{}", '{"a":1,"b":1}']),
        ({"enum": [one, [two], {"a": nine}]}, ["1", "[2]", '{"a":9}'], ["2", "true"]),
    ]:
        check(Grammar.from_json_schema(schema), valid, invalid)


def test_numpy_numbers_are_read_as_they_print():
    check(Grammar.from_json_schema({"const": np.uint64(2**64 - 1)}), [str(2**64 - 1)], [str(2**64)])
    check(Grammar.from_json_schema({"maximum": np.float32(0.1)}), ["0.1"], ["0.100000001"])


def test_random_bounds_and_steps():
    rng = random.Random(0)
    for _ in range(40):
        low, high = sorted(rng.randint(-3000, 3000) // rng.choice([1, 100]) for _ in range(2))
        step = rng.choice([1, 4, 25, 70, 300])
        schema = {"minimum": low / 100, "maximum": high / 100, "multipleOf": step / 100}
        grammar = Grammar.from_json_schema(schema)
        for cents in [
            low - 1,
            low,
            high,
            high + 1,
            *(rng.randint(-30, 30) * 25 * 4 ** rng.randint(0, 1) for _ in range(60)),
        ]:
            assert grammar.matches(str(cents / 100)) == (low <= cents <= high and cents % step == 0)


def test_strings_are_well_formed_json():
    check(
        Grammar.from_json_schema(STRING | {"maxLength": 1}),
        [r'"\u0041"', r'"\/"', r'"\uD83D\ude00"', '"\x7f"'],
        [r'"\ud83d"', r'"\ude00"', r'"\x"', '"\n"', '"""', b'"\xff"'],
    )


def test_undeclared_keys():
    schema = {"properties": {"a": INTEGER, "é/": INTEGER}}
    check(Grammar.from_json_schema(schema), ['{"a":1,"é/":2}'], ['{"a":1,"b":2}', '{"é/":2,"a":1}'])
    check(
        Grammar.from_json_schema(schema, extra_properties=True),
        ['{"a":1,"b":""}', '{"aa":"","":""}', r'{"\u00e9/":1}'],
        [
            '{"a":1,"a":""}',
            '{"a":1,"a":1}',
            r'{"a":1,"\u0061":""}',
            r'{"\u00E9/":""}',
            r'{"é\/":""}',
        ],
    )
    check(Grammar.from_json_schema({"additionalProperties": INTEGER}), ['{"x":1}'], ['{"x":""}'])


def test_a_repeated_key_cannot_undo_what_the_schema_needs():
    schema = {"type": "object", "not": {"additionalProperties": INTEGER}}
    check(Grammar.from_json_schema(schema), ['{"x":1,"x":""}'], ['{"x":"","x":1}'])
    schema["allOf"] = [{"not": {"additionalProperties": {"type": "string"}}}]
    check(Grammar.from_json_schema(schema), ['{"x":null}'], ['{"x":"","x":1}', '{"x":1,"x":""}'])
    schema = {"properties": {"a": {}}, "minProperties": 2}
    check(
        Grammar.from_json_schema(schema, extra_properties=True),
        ['{"a":1,"x":1}'],
        ['{"x":1,"x":1}'],
    )


def test_whitespace():
    value = {"a": [1, {}]}
    compact, spaced = json.dumps(value, separators=",:"), json.dumps(value)
    indented = json.dumps(value, indent=2)
    check(Grammar.from_json_schema({}), [compact, spaced], [indented, "[  ]", " 1", "1 "])
    check(Grammar.from_json_schema({}, whitespace=""), [compact], [spaced])
    check(Grammar.from_json_schema({}, whitespace=r"\s*"), [spaced, indented], ["[\f]", "1\n"])


def test_every_kind_of_source(tmp_path):
    text = '{\r\n"enum": ["é"]\r\n}\r\n'
    path = tmp_path / "schema.json"
    path.write_bytes(codecs.BOM_UTF8 + text.encode())
    for source in (text, "\ufeff" + text, text.encode(), text.encode("utf-16"), path):
        check(Grammar.from_json_schema(source), ['"é"'], ['"e"'])


def test_pydantic_models():
    pydantic = pytest.importorskip("pydantic")

    class Cat(pydantic.BaseModel):
        kind: Literal["cat"] = "cat"
        lives: int = pydantic.Field(9, ge=0, le=9)

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"] = "dog"
        born: datetime.date | None = None

    class Home(pydantic.BaseModel):
        size: enum.Enum("Size", {"S": "small", "L": "large"})
        pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]]
        next_door: "Home | None" = None

    inner = Home(size="small", pets=[Cat(), Dog(born="2020-02-29")])
    check(
        Grammar.from_json_schema(Home),
        [Home(size="large", pets=[], next_door=inner).model_dump_json()],
        [
            '{"size":"small","pets":[{"lives":1}]}',
            '{"size":"small","pets":[{"kind":"dog","lives":1}]}',
        ],
    )


def test_schemas_combine_with_each_other_and_with_text():
    first, second = (
        Grammar.from_json_schema({"type": "object", "required": ["tag"], **tagged(tag, x=kind)})
        for tag, kind in [("a", INTEGER), ("b", STRING)]
    )
    a, b = '{"tag":"a","x":1}', '{"tag":"b","x":"é"}'
    check(first | second, [a, b], ['{"tag":"a","x":""}'])
    check(Grammar.text_until("</think>") + first, ['{"é</think>' + a], [a, "</think>" * 2 + a])
    check(Grammar.from_regex("(?s).*") + second, [a + b, '{"' + b], [b + a])
    check(
        Grammar.from_choices(["[[x"]) | Grammar.from_json_schema(TREE | {"maxItems": 0}),
        ["[[x", "[]"],
        ["[["],
    )
    with pytest.raises(GrammarError, match="cannot be combined exactly"):
        Grammar.from_regex("(?s).*") + Grammar.from_json_schema(TREE)
