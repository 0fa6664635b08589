"""Random schemas whose objects take keys in any order, and whose arrays have unique items."""

import json
import warnings

from jaxkern import Grammar, GrammarError

from ..oracles.json_schema import Judge
from .texts import random_texts

# They share prefixes, lead bytes and escapes.
NAMES = ["", "a", "ab", "abc", "b", "ba", "name", "é", "è", "日本", "a\n", 'a"', "a/", "😀"]
VALUES = [None, True, False, 0, 1, 10, 100, -1, 1.5, 15, "", "1", "a", "ab", "é", "\n"]
SCALARS = [{"type": "integer"}, {"type": "boolean"}, {"enum": ["a", 10]}, {"type": "string"}, False]


def _object(rng, depth, pool=NAMES):
    names = rng.sample(pool, min(rng.choice([1, 3, 4, 5, 10]), len(pool)))
    properties = {name: _value(rng, depth - 1) for name in names}
    chance = rng.choice([0.3, 0.3, 0.8])
    required = [name for name in names if properties[name] and rng.random() < chance]
    schema = {"type": "object", "properties": properties, "required": required}
    for keyword, choices in {
        "additionalProperties": [False, False, {"type": "null"}],
        "maxProperties": [len(required) + spare for spare in range(3)],
        "minProperties": [1, 1, 2],
        "patternProperties": [{"^a": {"type": ["integer", "null"]}}],
    }.items():
        if rng.random() < (0.6 if keyword == "additionalProperties" else 0.15):
            schema[keyword] = rng.choice(choices)
    return schema


def _value(rng, depth):
    kind = rng.random() * (1 if depth > 0 else 0.6)
    if kind < 0.5:
        return rng.choice(SCALARS)
    if kind < 0.58:
        items = {"enum": rng.sample(VALUES, rng.choice([3, 11, 16]))}
        bounds = rng.choice([{}, {"minItems": 1}, {"minItems": 3, "maxItems": 4}, {"maxItems": 2}])
        return {"type": "array", "items": items, "uniqueItems": True, **bounds}
    if kind < 0.6:
        return {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
    if kind < 0.7:
        return {"type": "array", "items": _value(rng, depth), "maxItems": 2}
    if kind < 0.77:
        return _union(rng, 0)
    return _object(rng, depth)


def _union(rng, depth):
    """Its branches draw on a few names, so that they have some in common."""
    pool = rng.sample(NAMES, rng.choice([4, 7, 11]))
    branches = [_object(rng, depth, pool) for _ in range(rng.choice([2, 2, 3, 4]))]
    for index, branch in enumerate(branches if rng.random() < 0.4 else ()):
        tag = {"kind": {"const": "x" * (index + 1)}}
        branch["properties"] = tag | branch["properties"]
        branch["required"].append("kind")
    for branch in branches if rng.random() < 0.8 else ():
        branch.pop("maxProperties", None)
        branch.pop("minProperties", None)
    return {"anyOf": branches}


def draw(rng, large):
    whitespace = rng.choice(["", " ?", r"\s{0,2}", " *"])
    schema = _union(rng, 1 + large) if rng.random() < 0.4 else _object(rng, 2 + large)
    return {"schema": schema, "whitespace": whitespace}


class _Number(str):
    """As it was written, since a float might overflow."""


class _Members(list):
    """An object's pairs, as they were written."""


def _has_any_repeat(text):
    repeats = []
    json.loads(text, object_pairs_hook=lambda pairs: repeats.append(len(dict(pairs)) < len(pairs)))
    return any(repeats)


def _changed(rng, value, chance):
    """`value` with its keys and items shuffled, and by `chance` one dropped or written twice."""
    if not isinstance(value, list):
        # ASCII need not be taken with an escape, and `ensure_ascii` gives DEL one.
        in_ascii = rng.random() < 0.5 and "\x7f" not in str(value)
        return value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=in_ascii)
    parts = rng.sample(value, len(value))
    if parts and rng.random() < chance:
        parts = parts[1:] if rng.random() < 0.5 else [*parts, parts[0]]
    if not isinstance(value, _Members):
        return "[" + ",".join(_changed(rng, item, chance) for item in parts) + "]"
    written = (f"{_changed(rng, key, 0)}:{_changed(rng, item, chance)}" for key, item in parts)
    return "{" + ",".join(written) + "}"


def _repeats_declared_key(text, schema):
    value = json.loads(text, object_pairs_hook=_Members)
    for branch in schema.get("anyOf", [schema]):
        names = [name for name, _ in value if name in branch["properties"]]
        if len(set(names)) == len(names):
            return False
    return True


def compiled(schema, whitespace):
    """The grammar or None, and whether it has every order."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            grammar = Grammar.from_json_schema(
                schema, whitespace=whitespace, extra_properties=True, key_order="any"
            )
        except GrammarError:
            return None, False
    return grammar, not caught


def check(rng, schema, whitespace):
    grammar, is_exact = compiled(schema, whitespace)
    if grammar is None:
        return "refused"
    is_valid = Judge(schema)
    # Undeclared keys count once towards a minimum.
    is_exact &= '"minProperties": 2' not in is_valid.text
    for text in random_texts(rng, grammar, [0, 10, 30, 60, 100, 150], checks_needs=True):
        assert is_valid(text), f"wrote the invalid {text}"
        assert not _repeats_declared_key(text, schema), f"repeated a key in {text}"
        value = json.loads(text, object_pairs_hook=_Members, parse_float=_Number)
        for chance in (0, 0, 0.3, 0.3):
            other = _changed(rng, value, chance)
            if grammar.matches(other):
                assert is_valid(other), f"took the invalid {other}"
                assert not _repeats_declared_key(other, schema), f"took a repeat in {other}"
            elif is_exact and not _has_any_repeat(other):
                assert not is_valid(other), f"refused the valid {other}"
    return "agreed" if is_exact else "unjudged"
