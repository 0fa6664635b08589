"""Random structural tags, against a matcher that tries every way to split a text.

Only a schema's own texts are judged by the compiler, and that by the schema's grammar alone.
"""

import functools
import re

from jaxkern import Grammar, GrammarError

from .texts import random_texts

_TRIGGERS = ["<f", "@@", "[T]", "aba"]
_ENDS = [";", "</f>", "aa", "@", "}"]
_PIECES = [*_TRIGGERS, *_ENDS, "a", "b", "<", "1", ",", '"', "é", "[1]", '{"a":"x"}']
_PATTERNS = ["[0-9]+", "a?b", "[^;]{0,2}"]
_SCHEMAS = [{"type": "array"}, {"properties": {"a": {"type": "string"}}, "type": "object"}]


def _draw_tag(rng, depth, trigger):
    begin, ends = trigger + rng.choice(["", "a", "b"]), rng.sample(_ENDS, rng.randint(1, 2))
    return {"type": "tag", "begin": begin, "content": _draw(rng, depth - 1), "end": ends}


def _draw(rng, depth):
    excludes = {"excludes": rng.sample(_PIECES[:10], rng.choice([0, 0, 1, 2]))}
    if not depth or rng.random() < 0.15:
        return rng.choice(
            [
                {"type": "const_string", "value": rng.choice(_PIECES)},
                {"type": "regex", "pattern": rng.choice(_PATTERNS)},
                {"type": "any_text", **excludes},
                {"type": "json_schema", "json_schema": rng.choice(_SCHEMAS)},
            ]
        )
    kinds = ["sequence", "or", "repeat", "tag", "tags_with_separator", "dispatch"]
    kind, triggers = rng.choice([*kinds, "triggered_tags"]), rng.sample(_TRIGGERS, 2)
    counts = {"at_least_one": rng.random() < 0.3, "stop_after_first": rng.random() < 0.3}
    match kind:
        case "tag":
            return _draw_tag(rng, depth, triggers[0])
        case "sequence" | "or":
            fields = {"elements": [_draw(rng, depth - 1) for _ in range(2)]}
        case "repeat":
            bounds = {"min": rng.randint(0, 2), "max": rng.choice([-1, 2])}
            fields = {"content": _draw(rng, depth - 1), **bounds}
        case "dispatch":
            rules = [[trigger, _draw(rng, depth - 1)] for trigger in triggers]
            fields = {"rules": rules, "loop": rng.random() < 0.7, **excludes}
        case "tags_with_separator":
            tags = [_draw_tag(rng, depth, trigger) for trigger in triggers]
            fields = {"tags": tags, "separator": rng.choice(["", ","]), **counts}
        case "triggered_tags":
            tags = [_draw_tag(rng, depth, trigger) for trigger in triggers]
            fields = {"tags": tags, "triggers": triggers, **counts, **excludes}
    return {"type": kind, **fields}


def draw(rng, large):
    return {"format": _draw(rng, rng.randint(1, 3 if large else 2))}


@functools.cache
def _schema(index):
    return Grammar.from_json_schema(_SCHEMAS[index], whitespace=r"\s*")


class _Matcher:
    """Each method gives the positions at which something may end. `closers` are the tag's ends."""

    def __init__(self, text):
        self.text = text
        self.known = {}

    def after(self, format, starts, closers):
        for start in starts:
            if (id(format), start) not in self.known:
                self.known[id(format), start] = self.ends(format, start, closers)
        return {end for start in starts for end in self.known[id(format), start]}

    def literal(self, texts, starts):
        return {at + len(t) for at in starts for t in texts if self.text.startswith(t, at)}

    def where(self, start, holds):
        return {end for end in range(start, len(self.text) + 1) if holds(self.text[start:end])}

    def free(self, start, excluded):
        return self.where(start, lambda text: not any(marker in text for marker in excluded))

    def ends(self, format, start, closers):
        match format:
            case {"type": "const_string", "value": value}:
                return self.literal([value], {start})
            case {"type": "regex", "pattern": pattern}:
                return self.where(start, re.compile(pattern).fullmatch)
            case {"type": "json_schema", "json_schema": schema}:
                return self.where(start, _schema(_SCHEMAS.index(schema)).matches)
            case {"type": "any_text", "excludes": excludes}:
                return self.free(start, [*excludes, *closers])
            case {"type": "sequence", "elements": [first, second]}:
                return self.after(second, self.after(first, {start}, closers), closers)
            case {"type": "or", "elements": options}:
                return {end for each in options for end in self.after(each, {start}, closers)}
            case {"type": "repeat", "content": content, "min": least, "max": most}:
                found, at = set(), {start}
                for count in range((least + len(self.text) if most == -1 else most) + 1):
                    found |= at if count >= least else set()
                    at = self.after(content, at, closers)
                return found
            case {"type": "tag", "begin": begin, "content": content, "end": ends}:
                return self.literal(ends, self.after(content, self.literal([begin], {start}), ends))
            case {"type": "tags_with_separator", "tags": tags, "separator": separator}:
                found, at = set() if format["at_least_one"] else {start}, {start}
                while ended := self.any_tag(tags, at):
                    found |= ended
                    at = () if format["stop_after_first"] else self.literal([separator], ended)
                return found
        return self.dispatched(format, start, closers)

    def any_tag(self, tags, starts):
        return {end for tag in tags for end in self.after(tag, starts, ())}

    def dispatched(self, format, start, closers):
        is_tags = format["type"] == "triggered_tags"
        cases = dict(
            zip(format["triggers"], format["tags"], strict=True) if is_tags else format["rules"]
        )
        loops = not format["stop_after_first"] if is_tags else format["loop"]
        excluded = [*format["excludes"], *(closers if is_tags else ())]
        starts = self.any_tag(cases.values(), {start}) if format.get("at_least_one") else {start}
        if format.get("at_least_one") and not loops:
            return starts
        found = set()
        while starts:
            first = starts.pop()
            free = self.free(first, [*cases, *excluded])
            found |= free
            # Free text stops one character short of a marker's end.
            read = self.text[first : max(free) + 1]
            for trigger, case in cases.items():
                if read.endswith(trigger) and not read.endswith((*excluded,)):
                    at = first + len(read) - len(trigger) * is_tags
                    (starts if loops else found).update(self.after(case, {at}, closers))
        return found


def is_in(format, text):
    return len(text) in _Matcher(text).after(format, {0}, ())


def texts_near(rng, grammar):
    """Texts of the grammar, with pieces put in that are apt to be misread."""
    for text in random_texts(rng, grammar, [0, 2, 5, 10, 15, 20]):
        yield text
        for _ in range(5):
            cut = rng.randint(0, len(text))
            pieces = "".join(rng.choices(_PIECES, k=rng.randint(0, 2)))
            yield text[:cut] + pieces + text[cut + rng.randint(0, 2) :]


def check(rng, format):
    try:
        grammar = Grammar.from_structural_tag(format)
    except GrammarError as error:
        assert re.search("combined exactly|limit", str(error))
        return "refused"
    is_exact = not grammar._automaton.conflicts.lost_texts
    for text in texts_near(rng, grammar):
        matches, wanted = grammar.matches(text), is_in(format, text)
        assert wanted or not matches, f"accepted {text!r}"
        assert matches or not wanted or not is_exact, f"refused {text!r}"
    return "agreed" if is_exact else "accepted only valid texts"
