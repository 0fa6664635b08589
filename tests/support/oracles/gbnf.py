"""The texts of a well-formed GBNF grammar with no tokens. It shares no code with the compiler."""

import dataclasses
import re

from . import earley

_LEXEME = re.compile(
    r"""\#[^\r\n]* | "(?:[^"\\]|\\.)*" | \[(?:[^]\\]|\\.)*\]
    | \{(?:\#.*?\n|[^}])*\} | ::= | [\w-]+ | \S""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x..|\\u....|\\U........|\\.|."


@dataclasses.dataclass(frozen=True)
class _Class:
    ranges: tuple[tuple[int, int], ...]
    negated: bool = False

    def __contains__(self, character):
        return any(low <= ord(character) <= high for low, high in self.ranges) != self.negated

    def draw(self, rng):
        """A member, or if none is found some other character."""
        ends = [end + step for span in self.ranges for end in span for step in (-1, 0, 1)]
        inner = [rng.randint(*sorted(span)) for span in self.ranges for _ in range(3)]
        points = [c for c in ends + inner if 0 <= c < 0xD800 or 0xE000 <= c < 0x110000]
        members = [c for c in [*map(chr, points), *"ab( é😀"] if c in self]
        return rng.choice(members or "a")


def _code_point(written):
    if len(written) > 2:
        return int(written[2:], 16)
    return ord({r"\t": "\t", r"\r": "\r", r"\n": "\n"}.get(written, written[-1]))


class Oracle:
    def __init__(self, text, start="root"):
        self._rules, self._start = {}, start
        lexemes = [lexeme for lexeme in _LEXEME.findall(text) if lexeme[0] != "#"]
        heads = [index - 1 for index, lexeme in enumerate(lexemes) if lexeme == "::="]
        for head, end in zip(heads, [*heads[1:], None], strict=True):
            self._rules[lexemes[head]] = self._alternatives(iter(lexemes[head + 2 : end]))
        self._deriver = earley.Deriver(self._rules, start)

    def accepts(self, text):
        return earley.accepts(self._rules, self._start, text)

    def propose(self, rng, choices):
        """A text that is valid, unless the grammar has none or one of its classes is empty."""
        classes = self._deriver.derive(rng, choices) if self._deriver else []
        return "".join(members.draw(rng) for members in classes)

    def _rule(self, alternatives):
        name = f"#{len(self._rules)}"
        self._rules[name] = alternatives
        return name

    def _alternatives(self, lexemes):
        options = [[]]
        for lexeme in lexemes:
            if lexeme == ")":
                break
            if lexeme == "|":
                options.append([])
            elif lexeme[0] in "*+?{":
                options[-1].append(self._repeat(options[-1].pop(), lexeme))
            elif lexeme == "(":
                options[-1].append((self._rule(self._alternatives(lexemes)),))
            else:
                options[-1].append(_symbols(lexeme))
        return [sum(option, ()) for option in options]

    def _repeat(self, body, mark):
        written = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}.get(mark, mark)
        bounds = re.sub(r"#.*|[\s{}]", "", written).split(",")
        least, tail = int(bounds[0]), ()
        if bounds[-1]:
            for _ in range(int(bounds[-1]) - least):
                tail = (self._rule([(), body + tail]),)
        else:
            tail = (self._rule([()]),)
            self._rules[tail[0]].append(tail + body)
        return body * least + tail


def _symbols(lexeme):
    if lexeme == ".":
        return (_Class((), negated=True),)
    if lexeme[0] == '"':
        points = map(_code_point, re.findall(_CHARACTER, lexeme[1:-1], re.DOTALL))
        return tuple(_Class(((point, point),)) for point in points)
    if lexeme[0] != "[":
        return (lexeme,)
    members = lexeme[1:-1].removeprefix("^")
    spans = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", members, re.DOTALL)
    ranges = tuple((_code_point(low), _code_point(high or low)) for low, high in spans)
    return (_Class(ranges, lexeme[1] == "^"),) if ranges else ()
