"""Reads GBNF, the notation of llama.cpp, into the rule IR.

A rule ends with its line. It goes on to the next after `::=` or `|`, and inside parentheses.
"""

from __future__ import annotations

import dataclasses
import re

from jaxkern.grammar import _ir as ir
from jaxkern.grammar._frontends.notation import REPEATS, Source, check_start, one_character, one_of
from jaxkern.grammar._limits import UnenforceableError, located, shown, spend
from jaxkern.grammar._regular import charset, languages
from jaxkern.grammar._regular.charset import EVERY, LAST_CODE_POINT

_SPACE = re.compile(r"(?:[ \t]++|#[^\r\n]*+)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]++|#[^\r\n]*+)*+")
# llama.cpp has no `_` in names, but many grammars that are written for other engines do.
_NAME = re.compile(r"[A-Za-z0-9_-]+")
_NUMBER = re.compile(r"[0-9]+")
_HEX_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", **{mark: mark for mark in '\\"[]-'}}
_UNESCAPED = re.compile(r'[^"\\]+')
_RANGE_DASH = re.compile(r"-(?!\])")
_TOKEN_NAME = re.compile(r"<[^>]*>")
_GROUPS_IN_A_RULE = 32  # Deeper groups become rules, since the passes recurse into groups.
_LAST_TOKEN_ID = (1 << 31) - 1


def translate(text: str, start: str) -> ir.RuleSet:
    """The rules of a GBNF grammar."""
    rules = _Parser(Source(text)).parse()
    check_start(start, rules)
    return ir.RuleSet(rules, start)


@dataclasses.dataclass
class _Group:
    """A rule's body, or parentheses that are still open."""

    opened_at: int
    options: list[ir.Expression] = dataclasses.field(default_factory=list)
    parts: list[ir.Expression] = dataclasses.field(default_factory=list)

    def end_option(self) -> None:
        parts, self.parts = self.parts, []
        self.options.append(parts[0] if len(parts) == 1 else ir.Sequence(tuple(parts)))

    def close(self) -> ir.Expression:
        self.end_option()
        return one_of(self.options)


class _Parser:
    def __init__(self, source: Source) -> None:
        self.text, self.fail = source.text, source.fail
        self.at = 0
        self.rules: dict[str, ir.Expression] = {}
        self.first_uses: dict[str, int] = {}
        # Each `!<..>` that no repeat has taken yet, by its node: the text that it bars, and where.
        self.negations: dict[ir.Expression, tuple[str | None, int]] = {}

    def peek(self) -> str:
        return self.text[self.at : self.at + 1]

    def take(self, text: str) -> bool:
        found = self.text.startswith(text, self.at)
        self.at += len(text) * found
        return found

    def take_match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found[0] if found else ""

    def skip(self, *, lines: bool) -> None:
        self.take_match(_SPACE_AND_LINES if lines else _SPACE)

    def require(self, found: object, wanted: str) -> None:
        if not found:
            names = {"": "the end of the grammar", "\n": "the end of the line"}
            self.fail(
                f"expected {wanted}, found {names.get(self.peek(), repr(self.peek()))}", self.at
            )

    def parse(self) -> dict[str, ir.Expression]:
        rules = self.rules
        self.skip(lines=True)
        while self.peek():
            if self.peek() == "|":
                self.fail("a line cannot start with |: end the line before it with |", self.at)
            name = self.take_match(_NAME)
            self.require(name, "a rule's name")
            self.skip(lines=False)
            self.require(self.take("::="), "::=")
            self.skip(lines=True)
            with located(f"rule {shown(name)}"):
                rules[name] = self.body(name)  # As in llama.cpp, the last definition holds.
            self.skip(lines=True)
        for name, at in self.first_uses.items():
            if name not in rules:
                self.fail(f"the rule {shown(name)} is not defined", at)
        for _, at in self.negations.values():
            problem = "a negated token is supported only with * or + after it"
            self.fail(problem, at, UnenforceableError)
        return rules

    def body(self, name: str) -> ir.Expression:
        """Keeps its own stack, since generated grammars nest a group for each optional item."""
        groups = [_Group(self.at)]
        while self.peek() not in ("", "\r", "\n"):
            spend(8)
            group, start = groups[-1], self.at
            if self.take("|"):
                group.end_option()
            elif self.take("("):
                groups.append(_Group(start))
            elif self.take(")"):
                if len(groups) == 1:
                    self.fail("this ) closes nothing", start)
                groups.pop()
                closed = group.close()
                if len(groups) % _GROUPS_IN_A_RULE == 0:
                    part = f"{name} (part {len(self.rules)})"
                    self.rules[part], closed = closed, ir.Reference(part)
                groups[-1].parts.append(closed)
            elif self.peek() in "*+?{":
                if not group.parts:
                    self.fail(f"there is nothing for {self.peek()} to repeat", start)
                group.parts[-1] = self.repeat(group.parts[-1], lines=len(groups) > 1)
            elif self.take("::="):
                if len(groups) > 1:
                    break
                problem = 'a rule must start on its own line; end the one before with "" if it is'
                self.fail(f"{problem} empty or its last alternative is", start)
            else:
                group.parts.append(self.item())
            self.skip(lines=len(groups) > 1 or self.text[start] == "|")
        if len(groups) > 1:
            self.fail("this ( is never closed", groups[-1].opened_at)
        return groups[0].close()

    def item(self) -> ir.Expression:
        start = self.at
        if self.take('"'):
            return self.literal(start)
        if self.take("["):
            return self.character_class(start)
        if self.take("."):
            return ir.Characters(EVERY)
        if self.peek() == "<":
            return self.token()
        if self.take("!"):
            self.require(self.peek() == "<", "a token after !")
            token, placeholder = self.token(), ir.Choice(())
            self.negations[placeholder] = (
                token.name if isinstance(token, ir.Marker) else None,
                start,
            )
            return placeholder
        name = self.take_match(_NAME)
        self.require(name, "a name, a literal, a class or a group")
        self.first_uses.setdefault(name, start)
        return ir.Reference(name)

    def repeat(self, body: ir.Expression, *, lines: bool) -> ir.Expression:
        least, most = self.bounds(lines=lines)
        if body not in self.negations or least > 1 or most is not None:
            return ir.Repeat(body, least, most)
        # A grammar reads bytes, and cannot count tokens. Any number of them is just text.
        marker, _ = self.negations.pop(body)
        markers = (marker,) if marker else ()
        if least == 0:
            return ir.AnyText(markers)
        return ir.Regular(languages.without_markers(markers) & languages.of_length(1, None))

    def bounds(self, *, lines: bool) -> tuple[int, int | None]:
        start = self.at
        self.at += 1
        if self.text[start] != "{":
            return REPEATS[self.text[start]]
        self.skip(lines=lines)
        least = self.number()
        most: int | None = least
        self.skip(lines=lines)
        if self.take(","):
            self.skip(lines=lines)
            most = None if self.peek() == "}" else self.number()
            self.skip(lines=lines)
        self.require(self.take("}"), "}")
        if most is not None and most < least:
            self.fail(f"the repeat's minimum, {least}, is above its maximum, {most}", start)
        return least, most

    def number(self) -> int:
        digits = self.take_match(_NUMBER)
        self.require(digits, "a number")
        if len(digits) > 20:
            self.fail("the number is too large", self.at - len(digits))
        return int(digits)

    def literal(self, start: int) -> ir.Text:
        pieces = []
        while not self.take('"'):
            at = self.at
            if not (piece := self.take_match(_UNESCAPED)):
                code_point = self.character(start)
                if code_point > LAST_CODE_POINT or not charset.span(code_point, code_point):
                    self.fail(f"U+{code_point:04X} is not a character", at)
                piece = chr(code_point)
            pieces.append(piece)
        return ir.Text("".join(pieces))

    def character_class(self, start: int) -> ir.Expression:
        negated = self.take("^")
        if self.take("]"):
            return ir.Text("")  # So llama.cpp reads both `[]` and `[^]`.
        chars = 0
        while not self.take("]"):
            first = self.character(start)
            last = self.character(start) if self.take_match(_RANGE_DASH) else first
            if first <= (last := min(last, LAST_CODE_POINT)):
                chars |= charset.span(first, last)
            spend(charset.weight(chars) // 8)
        spend(charset.weight(chars))
        return one_character(~chars if negated else chars)

    def character(self, opened_at: int) -> int:
        """The next code point of a literal or a class."""
        spend(3)
        if not self.peek():
            self.fail(f"this {self.text[opened_at]} is never closed", opened_at)
        if escape := self.take_match(_HEX_ESCAPE):
            return int(escape[2:], 16)
        if self.take("\\"):
            if self.peek() not in _ESCAPES:
                known = r"\t \r \n \\ \" \[ \] \- \xXX \uXXXX \UXXXXXXXX"
                self.fail(f"bad escape \\{self.peek()}; the escapes are {known}", self.at - 1)
            character = _ESCAPES[self.peek()]
        else:
            character = self.peek()
        self.at += 1
        return ord(character)

    def token(self) -> ir.Expression:
        start = self.at
        if not self.take("<["):
            if not (name := self.take_match(_TOKEN_NAME)):
                self.fail("this < is never closed", start)
            return ir.Marker(name)
        ids: list[int] = []
        while not ids or self.take(","):
            first = self.number()
            last = self.number() if self.take("-") else first
            if not first <= last <= _LAST_TOKEN_ID:
                self.fail("token ids run upwards, from 0 to 2**31 - 1", start)
            spend(20 * (last + 1 - first))
            ids += range(first, last + 1)
        self.require(self.take("]>"), "]>")
        return one_of(map(ir.Token, ids))
