"""Parses a regular expression, in Python's dialect or in ECMA-262's, into a tree."""

from __future__ import annotations

import dataclasses
import enum
import re
import unicodedata
from typing import NamedTuple, NoReturn, TypeAlias

from jaxkern.grammar._limits import GrammarError, LimitError, UnenforceableError, spend
from jaxkern.grammar._regular import charset, unicode
from jaxkern.grammar._regular.charset import EVERY, CharSet

MAX_GROUP_DEPTH = 100


class Place(enum.IntEnum):
    START = enum.auto()
    END = enum.auto()
    END_OR_LAST_NEWLINE = enum.auto()
    LINE_START = enum.auto()
    LINE_END = enum.auto()
    WORD_EDGE = enum.auto()
    NOT_WORD_EDGE = enum.auto()


class Anchor(NamedTuple):
    place: Place
    chars: CharSet = 0  # What counts as part of a word, or as the end of a line.


@dataclasses.dataclass(frozen=True)
class Sequence:
    parts: tuple[Tree, ...]


@dataclasses.dataclass(frozen=True)
class Choice:
    options: tuple[Tree, ...]


@dataclasses.dataclass(frozen=True)
class Repeat:
    body: Tree
    least: int
    most: int | None


Tree: TypeAlias = CharSet | Anchor | Sequence | Choice | Repeat

_NEWLINE = charset.single("\n")
_CONTROL_ESCAPES = {"f": 12, "n": 10, "r": 13, "t": 9, "v": 11}
_QUANTIFIER = re.compile(r"[*+?]|\{(?=[0-9,])([0-9]*)(,?)([0-9]*)\}")
_FLAGS = re.compile(r"\?([aimsux]*)(?:-([imsx]+))?([:)])")
_GROUP_NAME = re.compile(r"\?P?<([^>]*)>")
# A backslash hides the character that would end a comment.
_GROUP_COMMENT = re.compile(r"(?:[^)\\]|\\.)*+\)", re.DOTALL)
_VERBOSE_GAP = re.compile(r"[ \t\n\r\f\v]+|#(?:[^\n\\]|\\.)*+", re.DOTALL)
_UNSUPPORTED_GROUPS = {
    ("?=", "?!", "?<=", "?<!"): "look-around",
    ("?P=", "?("): "a back-reference",
    ("?>",): "an atomic group",
}


def parse(pattern: str, *, ecma: bool) -> Tree:
    parser = _Parser(pattern, ecma)
    tree = parser.choice()
    if parser.at < len(pattern):
        parser.fail("unbalanced parenthesis", parser.at)
    return tree


class _Parser:
    def __init__(self, pattern: str, ecma: bool) -> None:
        self.pattern, self.ecma = pattern, ecma
        self.at = 0
        self.flags: set[str] = set()
        self.depth = 0
        self.has_items = False
        self.group_names: set[str] = set()

    def fail(self, problem: str, at: int, error: type[GrammarError] = GrammarError) -> NoReturn:
        shown = self.pattern if len(self.pattern) <= 80 else self.pattern[:77] + "..."
        raise error(f"{problem} at position {at} of the pattern {shown!r}")

    def refuse(self, feature: str, at: int) -> NoReturn:
        self.fail(f"{feature} is not supported,", at, UnenforceableError)

    def take(self, text: str) -> bool:
        found = self.pattern.startswith(text, self.at)
        self.at += len(text) * found
        return found

    def take_match(self, regex: str | re.Pattern[str]) -> re.Match[str] | None:
        found = re.compile(regex).match(self.pattern, self.at)
        if found:
            self.at = found.end()
        return found

    def next_character(self, problem: str, at: int) -> str:
        if self.at == len(self.pattern):
            self.fail(problem, at)
        self.at += 1
        return self.pattern[self.at - 1]

    def choice(self) -> Tree:
        options = [self.sequence()]
        while self.take("|"):
            self.has_items = True
            options.append(self.sequence())
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def sequence(self) -> Tree:
        parts: list[Tree] = []
        while self.at < len(self.pattern) and self.pattern[self.at] not in "|)":
            spend(8)
            start = self.at
            if "x" in self.flags and self.take_match(_VERBOSE_GAP):
                continue
            if quantifier := self.take_match(_QUANTIFIER):
                if not parts or isinstance(parts[-1], Anchor):
                    self.fail("nothing to repeat", start)
                if isinstance(parts[-1], Repeat):
                    self.fail("multiple repeat", start)
                parts[-1] = self.repeat(parts[-1], quantifier)
            elif (item := self.item()) is not None:
                self.has_items = True
                parts.append(item)
                spend(2 * charset.weight(item) if isinstance(item, int) else 0)
        return Sequence(tuple(parts))

    def repeat(self, body: Tree, quantifier: re.Match[str]) -> Repeat:
        start = quantifier.start()
        if self.take("+"):
            self.refuse("a possessive repeat", start)
        self.take("?")  # Laziness changes which match is found, and not whether one is.
        if quantifier[0] in "*+?":
            return Repeat(body, int(quantifier[0] == "+"), 1 if quantifier[0] == "?" else None)
        low, comma, high = quantifier.groups()
        if self.ecma and not low:
            self.refuse("{,n}, which validators read in different ways,", start)
        if max(len(low), len(high)) > 10:
            self.fail("the repeat count is past the limit", start, LimitError)
        least = int(low or 0)
        most = int(high) if high else None if comma else least
        if most is not None and most < least:
            self.fail("min repeat greater than max repeat", start)
        return Repeat(body, least, most)

    def item(self) -> Tree | None:
        start = self.at
        character = self.next_character("", start)
        line_ends = unicode.ECMA_LINE_ENDS if self.ecma else _NEWLINE
        if character == "(":
            return self.group(start)
        if character == "[":
            return self.bracket_class(start)
        if character == ".":
            return EVERY if "s" in self.flags else ~line_ends
        if character in "^$" and "m" in self.flags:
            return Anchor(Place.LINE_START if character == "^" else Place.LINE_END, line_ends)
        if character == "^":
            return Anchor(Place.START)
        if character == "$":
            return Anchor(Place.END) if self.ecma else Anchor(Place.END_OR_LAST_NEWLINE, _NEWLINE)
        if character != "\\":
            return self.folded(charset.single(character))
        if anchor := self.take_match("[bB]" if self.ecma else "[bBAZz]"):
            if anchor[0] in "bB":
                place = Place.WORD_EDGE if anchor[0] == "b" else Place.NOT_WORD_EDGE
                return Anchor(place, self.named_class("w"))
            return Anchor(Place.START if anchor[0] == "A" else Place.END)
        if (chars := self.class_escape(start)) is not None:
            return chars
        if not self.take_match(r"(?=0|[0-7]{3})") and self.take_match(r"[1-9]|k<"):
            self.refuse("a back-reference", start)
        code_point = self.character_escape(start)
        return self.folded(charset.span(code_point, code_point))

    def group(self, start: int) -> Tree | None:
        for openings, feature in _UNSUPPORTED_GROUPS.items():
            if self.pattern.startswith(openings, self.at):
                self.refuse(feature, start)
        if self.take("?#"):
            if not self.take_match(_GROUP_COMMENT):
                self.fail("missing ), unterminated comment", start)
            return None
        outer = self.flags
        if flags := self.take_match(_FLAGS):
            on, off = set(flags[1]), set(flags[2] or "")
            replaced = {"a", "u"} if on & {"a", "u"} and flags[3] == ":" else set()
            self.flags = (outer - replaced | on) - off
            if on & off or {"a", "u"} <= self.flags:
                self.fail("flags contradict each other", start)
            if flags[3] == ")":
                if self.has_items or self.depth or flags[2] or not flags[1]:
                    self.fail("global flags must be set at the start of the pattern,", start)
                return None
        elif name := self.take_match(_GROUP_NAME):
            self.name_group(name[1], start)
        elif self.take("?"):
            self.fail("unknown extension", start)
        self.depth += 1
        if self.depth > MAX_GROUP_DEPTH:
            self.fail(f"groups nest past the limit of {MAX_GROUP_DEPTH}", start, LimitError)
        body = self.choice()
        if not self.take(")"):
            self.fail("missing ), unterminated group", start)
        self.depth -= 1
        self.flags = outer
        return body

    def name_group(self, name: str, start: int) -> None:
        if self.ecma and "\\" in name:
            self.refuse("an escape in a group's name", start)
        if not (name.replace("$", "_") if self.ecma else name).isidentifier():
            self.fail(f"bad group name {name!r}", start)
        if name in self.group_names and not self.ecma:
            self.fail(f"redefinition of group name {name!r}", start)
        self.group_names.add(name)

    def bracket_class(self, start: int) -> CharSet:
        negated = self.take("^")
        listed = named = 0
        first = self.at
        # In Python a leading ] is a member. In ECMA-262 it ends an empty class.
        while (self.at == first and not self.ecma) or not self.take("]"):
            begin = self.at
            low, chars = self.class_member(start)
            high: int | None = low
            if self.take_match(r"-(?!\])"):
                high, more = self.class_member(start)
                if self.ecma and (low is None or high is None):
                    chars |= more | charset.single("-")
                elif low is None or high is None or high < low:
                    self.fail("bad character range", begin)
            if low is None or high is None:
                named |= chars
            else:
                listed |= charset.span(low, high)
            spend(8 + charset.weight(listed) // 8)
        chars = self.folded(listed) | named
        return ~chars if negated else chars

    def class_member(self, class_start: int) -> tuple[int | None, CharSet]:
        """A code point, or None for a named class, and the set that it stands for."""
        start = self.at
        character = self.next_character("unterminated character set", class_start)
        if character != "\\":
            code_point = ord(character)
        elif (chars := self.class_escape(start)) is not None:
            return None, chars
        else:
            code_point = 8 if self.take("b") else self.character_escape(start)
        return code_point, charset.span(code_point, code_point)

    def class_escape(self, start: int) -> CharSet | None:
        if escape := self.take_match("[dswDSW]"):
            chars = self.named_class(escape[0].lower())
        elif escape := self.take_match(r"[pP](?:\{([^}]*)\}|([A-Z]))"):
            found = unicode.property_class(escape[1] or escape[2] or "")
            if found is None:
                self.refuse(
                    f"\\{escape[0]}, which is not a general category such as L or Nd,", start
                )
            if self.ecma and escape[0][0] == "P":  # ECMA-262 takes the complement first.
                return self.folded(~found)
            chars = self.folded(found)
        else:
            return None
        return ~chars if escape[0][0].isupper() else chars

    def named_class(self, letter: str) -> CharSet:
        if self.ecma:
            return self.folded(unicode.ECMA_CLASSES[letter])
        if "a" in self.flags:
            return unicode.ASCII_CLASSES[letter]
        return unicode.python_class(letter)

    def character_escape(self, start: int) -> int:
        code_point = self.ecma_escape() if self.ecma else self.python_escape(start)
        if code_point is not None:
            if code_point > charset.LAST_CODE_POINT:
                self.fail("bad escape, past U+10FFFF,", start)
            return code_point
        if digits := self.take_match("x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})"):
            return int(digits[1] or digits[2], 16)
        if digits := self.take_match("[0-7]{1,3}"):
            if int(digits[0], 8) > 0xFF:
                self.fail("octal escape past \\377", start)
            return int(digits[0], 8)
        character = self.next_character("bad escape, with nothing after it,", start)
        if character.isascii() and character.isalnum() and character not in _CONTROL_ESCAPES:
            self.fail(f"bad escape \\{character}", start)
        return _CONTROL_ESCAPES.get(character, ord(character))

    def python_escape(self, start: int) -> int | None:
        if digits := self.take_match("U([0-9a-fA-F]{8})"):
            return int(digits[1], 16)
        if name := self.take_match(r"N\{([^}]*)\}"):
            try:
                return ord(unicodedata.lookup(name[1]))
            except (KeyError, TypeError, ValueError):
                self.fail(f"undefined character name {name[1]!r}", start)
        return 7 if self.take("a") else None

    def ecma_escape(self) -> int | None:
        if digits := self.take_match(r"u\{([0-9a-fA-F]{1,8})\}"):
            return int(digits[1], 16)
        if pair := self.take_match(r"u(?i:(d[89ab][0-9a-f]{2}))\\u(?i:(d[c-f][0-9a-f]{2}))"):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if letter := self.take_match("c([a-zA-Z])"):
            return ord(letter[1]) % 32
        return None

    def folded(self, chars: CharSet) -> CharSet:
        if "i" not in self.flags:
            return chars
        foldable = unicode.ECMA_MAY_HAVE_CASE if self.ecma else unicode.MAY_HAVE_CASE
        cased = chars & foldable
        spend(20 if cased.bit_length() <= 0x80 else 200 + 12 * charset.weight(cased))
        return chars | unicode.other_cases(cased, "a" in self.flags) & foldable
