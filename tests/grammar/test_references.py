"""Which objects of a schema can be the target of a `$ref`."""

import pytest

from jaxkern import Grammar, GrammarError

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
NULL, STRING = {"type": "null"}, {"type": "string"}
# A draft, an identifier, and a reference to it.
IDENTIFIERS = [
    ({}, {"$id": "urn:x:a"}, "urn:x:a"),
    ({}, {"$anchor": "a"}, "#a"),
    ({}, {"$dynamicAnchor": "a"}, "#a"),
    (DRAFT_7, {"$id": "#a"}, "#a"),
    (DRAFT_4, {"id": "urn:x:a"}, "urn:x:a"),
]
DATA = {
    "unknown": lambda value: {"x-note": value},
    "unknown array": lambda value: {"x-note": [value]},
    "keyword under unknown": lambda value: {"x-note": {"properties": {"a": value}}},
    "default": lambda value: {"default": value},
    "examples": lambda value: {"examples": [value]},
    "const": lambda value: {"properties": {"p": {"const": value}}},
    "enum": lambda value: {"properties": {"p": {"enum": [value]}}},
    "property named properties": lambda value: {"properties": {"properties": {"x": value}}},
}


def assert_takes_strings(schema):
    grammar = Grammar.from_json_schema(schema)
    assert grammar.matches('"a"') and not grammar.matches("null")


@pytest.mark.parametrize(("draft", "identifier", "reference"), IDENTIFIERS)
@pytest.mark.parametrize("holding", DATA.values(), ids=DATA)
def test_data_declares_no_identifier(draft, identifier, reference, holding):
    schema = draft | holding(identifier | NULL) | {"allOf": [{"$ref": reference}]}
    assert_takes_strings(schema | {"definitions": {"a": identifier | STRING}})
    with pytest.raises(GrammarError, match=r"#/allOf/0/\$ref.*(remote|has nothing at)"):
        Grammar.from_json_schema(schema)


@pytest.mark.parametrize("name", ["const", "enum", "default", "examples", "$id", "x-note"])
@pytest.mark.parametrize("keyword", ["properties", "$defs"])
def test_a_name_is_not_a_keyword(keyword, name):
    assert_takes_strings({keyword: {name: {"$anchor": "a"} | STRING}, "$ref": "#a"})


@pytest.mark.parametrize(
    "holder", [{"$defs": {"a": {"$id": "#a"} | NULL}}, {"items": {"$anchor": "a"} | NULL}]
)
def test_another_drafts_keyword_comes_after_the_drafts_own(holder):
    schema = DRAFT_7 | holder | {"allOf": [{"$ref": "#a"}]}
    assert Grammar.from_json_schema(schema).matches("null")
    assert_takes_strings(schema | {"definitions": {"a": {"$id": "#a"} | STRING}})


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/components/schemas/a", "components": {"schemas": {"a": STRING}}},
        {"$ref": "#/examples/1", "examples": [NULL, STRING]},
        # An `$id` on the way is data, and does not change the base.
        {"$ref": "#/x/a", "x": {"$id": "urn:x", "a": {"$ref": "#/n"}, "n": NULL}, "n": STRING},
        # The target is a schema, and sees its own identifiers after the document's.
        {"$ref": "#/x", "x": {"$id": "urn:x", "$ref": "#/$defs/n", "$defs": {"n": STRING}}},
        {"$ref": "#/x", "x": {"$ref": "#n", "$defs": {"n": {"$anchor": "n"} | STRING}}},
        {
            "$ref": "#/x",
            "x": {"$ref": "#n", "items": {"$anchor": "n"} | NULL},
            "items": {"$anchor": "n"} | STRING,
        },
    ],
)
def test_a_pointer_may_lead_into_data(schema):
    assert_takes_strings(schema)


def test_a_schema_under_data_may_recurse():
    tree = {"type": "array", "items": {"$ref": "#/x/tree"}}
    grammar = Grammar.from_json_schema({"$ref": "#/x/tree", "x": {"tree": tree}})
    assert grammar.matches("[[],[[]]]") and not grammar.matches("[[1]]")


def test_a_target_that_validators_disagree_on_is_refused():
    schema = {"$ref": "#/x", "x": {"$id": "urn:x", "$ref": "#/n", "n": NULL}, "n": STRING}
    with pytest.raises(GrammarError, match=r"#/x/\$ref cannot be enforced"):
        Grammar.from_json_schema(schema)


def test_long_keys_that_differ_only_in_the_middle_are_different_places():
    first, second = ("k" * 5000 + middle + "k" * 5000 for middle in "ab")
    schema = {
        "$defs": {first: NULL, second: STRING},
        "not": {"$ref": f"#/$defs/{first}"},
        "$ref": f"#/$defs/{second}",
    }
    assert_takes_strings(schema)
