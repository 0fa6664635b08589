"""Schemas from Python types, judged by pydantic's own validation."""

import dataclasses
import fractions
import ipaddress
import json
import random
import uuid
from typing import Annotated

import numpy as np
import pytest

import jaxkern as jk
from support.guide import generate, vocabulary

pydantic = pytest.importorskip("pydantic")


@dataclasses.dataclass
class Point:
    x: int


class Model(pydantic.BaseModel):
    x: int


@pytest.mark.parametrize(
    ("source", "valid", "invalid"),
    [
        (Point, {"x": 1}, {"x": "1"}),
        (pydantic.TypeAdapter(Point), {"x": 1}, {}),
        (list[Model], [{"x": 1}], {"x": 1}),
        (Point | None, None, 1),
        (int, 1, 1.5),
    ],
)
def test_sources(source, valid, invalid):
    grammar = jk.Grammar.from_json_schema(source)
    assert grammar.matches(json.dumps(valid)) and not grammar.matches(json.dumps(invalid))


def test_a_dataclass_is_a_tool_or_its_parameters():
    adapted = {"name": "Point", "parameters": pydantic.TypeAdapter(Point)}
    for definition in (Point, adapted):
        grammar = jk.Tools([definition], style="hermes").grammar(choice="required")
        call = '<tool_call>\n{"name": "Point", "arguments": {"x": %s}}\n</tool_call>'
        assert grammar.matches(call % "1") and not grammar.matches(call % "true")


@pytest.mark.parametrize(
    "kind",
    [
        *(pydantic.UUID1, pydantic.UUID4, dict[uuid.UUID, bool]),
        *(pydantic.IPvAnyAddress, pydantic.IPvAnyInterface, pydantic.IPvAnyNetwork),
        *(ipaddress.IPv4Interface, ipaddress.IPv4Network),
        *(ipaddress.IPv6Interface, ipaddress.IPv6Network),
        *(pydantic.Base64Bytes, pydantic.Base64UrlBytes),
        Annotated[
            fractions.Fraction, pydantic.WithJsonSchema({"type": "string", "format": "fraction"})
        ],
    ],
    ids=lambda kind: str(kind)[-40:],
)
def test_pydantic_accepts_what_is_generated_for_its_formats(kind):
    adapter, vocab = pydantic.TypeAdapter(kind), vocabulary()
    guide = jk.Guide(vocab, [jk.Grammar.from_json_schema(adapter)])
    texts = generate(guide, vocab, np.zeros(64, int), 60, np.random.default_rng(0))
    assert len({repr(adapter.validate_json(text)) for text in texts}) > 8


@pytest.mark.parametrize(
    ("kind", "bits"), [(ipaddress.IPv4Network, 32), (ipaddress.IPv6Network, 128)]
)
def test_a_network_of_any_prefix_has_no_host_bits(kind, bits):
    grammar, rng = jk.Grammar.from_json_schema(kind), random.Random(0)
    for prefix in range(bits + 1):
        network = kind((rng.getrandbits(bits), prefix), strict=False)
        assert grammar.matches(f'"{network}"')
        for host_bit in range(bits - prefix):
            assert not grammar.matches(f'"{network.network_address + (1 << host_bit)}/{prefix}"')


@pytest.mark.parametrize(
    ("schema", "hint"),
    [
        ({"name": "f", "parameters": {"type": "object"}}, "under 'parameters'"),
        ({"name": "f", "schema": Model}, "under 'schema'"),
        (
            {"outputSchema": {"type": "null"}, "inputSchema": {"type": "null"}},
            "under 'inputSchema'",
        ),
        ({"a": {"type": "null"}, "b": {"type": "null"}}, "belong under 'properties'"),
        ({"title": "a"}, "any JSON value is allowed$"),
    ],
)
def test_a_root_that_constrains_nothing_is_warned_of(schema, hint):
    with pytest.warns(UserWarning, match=f"constrains nothing.*{hint}") as caught:
        assert jk.Grammar.from_json_schema(schema).matches("42")
    assert caught[0].filename == __file__


def test_any_json_may_be_asked_for_on_purpose():
    assert jk.Grammar.from_json_schema({}) == jk.Grammar.from_json_schema(True)
