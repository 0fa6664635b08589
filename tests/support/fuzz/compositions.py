"""Random compositions, against a matcher that tries every way to split a text.

A composition is a nested tuple. Only a schema's own texts are judged by the compiler, and that by
the schema's grammar alone.
"""

import functools
import re

from jaxkern import Grammar, GrammarError

from ..time_limit import processor_seconds
from .texts import random_texts

MARKERS = ["</think>", "<a>", "[T]", "aa", "{x", '"', "é>"]
_TEXTS = ["", "a", "{", "}", "[", '"', '{"a":', "[[1", "é", ", ", "\n", "1", *MARKERS]
_PATTERNS = ["[a-z]*", "[^>]{0,3}", "[0-9]+", r'[\[\]"]{1,2}', "[^\n]*\n", "é?", ".{2}"]
_STRING = {"type": "string"}
_CALL = {"name": {"const": "f"}, "a": {"type": "object", "properties": {"a": _STRING}}}
SCHEMAS = [
    {},
    _STRING,
    {"type": "string", "maxLength": 3},
    {"type": "integer"},
    {"enum": ["{x", "</think>", 1]},
    {"type": "array", "items": {"$ref": "#"}},
    {"type": "array", "items": _STRING, "minItems": 2, "maxItems": 3},
    {"type": "object", "properties": _CALL, "required": ["name", "a"]},
    {"type": "object", "properties": {"a": {"$ref": "#"}, "b": {"type": "string", "maxLength": 9}}},
]


@functools.cache
def _schema(index):
    return Grammar.from_json_schema(SCHEMAS[index], whitespace="")


def _draw_tree(rng, depth):
    kind = rng.random()
    if depth and kind < 0.6:
        parts = [_draw_tree(rng, depth - 1) for _ in range(rng.randint(2, 3))]
        return (rng.choice(["sequence", "one_of", "+", "|"]), *parts)
    if depth and kind < 0.75:
        least = rng.randint(0, 2)
        most = rng.choice([None, least, least + 1])
        return "repeat", _draw_tree(rng, depth - 1), least, most, rng.choice(["", *_TEXTS[:3]])
    if depth and kind < 0.85:
        return "optional", _draw_tree(rng, depth - 1)
    return rng.choice(
        [
            ("text", rng.choice(_TEXTS)),
            ("regex", rng.choice(_PATTERNS)),
            ("marker", rng.choice(MARKERS)),
            ("text_until", rng.choice(MARKERS)),
            ("any_text", *rng.sample(MARKERS, rng.randint(0, 2))),
            *[("schema", rng.randrange(len(SCHEMAS)))] * 3,
        ]
    )


def draw(rng, large):
    return {"tree": _draw_tree(rng, rng.randint(1, 3 if large else 2))}


def grammar_of(tree):
    def part_of(tree):
        return tree[1] if tree[0] == "text" else grammar_of(tree)

    match tree:
        case "text", text:
            return Grammar.sequence([text])
        case "regex", pattern:
            return Grammar.from_regex(pattern)
        case "schema", index:
            return _schema(index)
        case "any_text", *markers:
            return Grammar.any_text(excluding=markers)
        case (("marker" | "text_until") as method, marker):
            return getattr(Grammar, method)(marker)
        case "optional", part:
            return grammar_of(part).optional()
        case "repeat", part, least, most, separator:
            return grammar_of(part).repeat(least, most, separator=separator)
        case (("+" | "|") as operator, first, second, *rest):
            parts = [part_of(first), grammar_of(second), *map(part_of, rest)]
            return functools.reduce(lambda a, b: a + b if operator == "+" else a | b, parts)
        case method, *parts:
            return getattr(Grammar, method)(map(part_of, parts))


def _leaf_matches(leaf, text):
    match leaf:
        case "text" | "marker", wanted:
            return text == wanted
        case "regex", pattern:
            return re.fullmatch(pattern, text)
        case "schema", index:
            return _schema(index).matches(text)
        case "text_until", marker:
            return 0 <= text.find(marker) == len(text) - len(marker)
        case "any_text", *markers:
            return not any(marker in text for marker in markers)


def is_in(tree, text):
    def after(tree, starts):
        return set().union(*(ends(tree, start) for start in starts))

    @functools.cache
    def ends(tree, start):
        match tree:
            case "sequence" | "+", *parts:
                return functools.reduce(lambda at, part: after(part, at), parts, {start})
            case "one_of" | "|", *parts:
                return set().union(*(ends(part, start) for part in parts))
            case "optional", part:
                return {start} | ends(part, start)
            case "repeat", part, least, most, separator:
                found, at = set(), {start}
                for count in range((least + len(text) + 1 if most is None else most) + 1):
                    found |= at if count >= least else set()
                    at = after(part, after(("text", separator), at) if count else at)
                return found
        return {end for end in range(start, len(text) + 1) if _leaf_matches(tree, text[start:end])}

    return len(text) in ends(tree, 0)


def _near_text(rng, tree):
    """A text that is often one of the tree's, made of pieces that are apt to be misread."""
    match tree:
        case "sequence" | "+", *parts:
            return "".join(_near_text(rng, part) for part in parts)
        case "one_of" | "|", *parts:
            return _near_text(rng, rng.choice(parts))
        case "optional", part:
            return rng.choice(["", _near_text(rng, part)])
        case "repeat", part, least, _, separator:
            return separator.join(_near_text(rng, part) for _ in range(least + rng.randint(0, 1)))
        case "text" | "marker", text:
            return text
        case "schema", index:
            (text,) = random_texts(rng, _schema(index), [rng.randint(0, 12)])
            return text.replace('""', f'"{rng.choice(_TEXTS)}"', rng.randint(0, 1))
    noise = "".join(rng.choices([*_TEXTS, '{"name":"f","a":{"a":"'], k=rng.randint(0, 3)))
    return noise + tree[1] if tree[0] == "text_until" else noise


def check(rng, tree):
    try:
        with processor_seconds(30):
            grammar = grammar_of(tree)
    except GrammarError as error:
        assert re.search("combined exactly|limit", str(error))
        return "refused"
    for text in random_texts(rng, grammar, [0, 3, 10, 20, 40]):
        assert is_in(tree, text), f"generated {text!r}"
    is_exact = not grammar._automaton.conflicts.lost_texts
    assert is_exact or re.search("any_text|text_until", str(tree))
    for _ in range(30):
        text = _near_text(rng, tree)
        if rng.random() < 0.3:
            cut = rng.randint(0, len(text))
            text = text[:cut] + rng.choice(_TEXTS) + text[cut + rng.randint(0, 2) :]
        matches, wanted = grammar.matches(text), is_in(tree, text)
        assert wanted or not matches, f"accepted {text!r}"
        assert matches or not wanted or not is_exact, f"refused {text!r}"
    return "agreed" if is_exact else "accepted only valid texts"
