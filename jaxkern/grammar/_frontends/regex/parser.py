"""Parses a regular expression, in Python's dialect or in ECMA-262's, into a tree.

Some syntax of other dialects is legal in these two, but means something else. `[[:alpha:]]` is one
of `[:alph` followed by `]`, which no author intends. The parser refuses such syntax.
"""

from __future__ import annotations

import functools
import re
import unicodedata
from typing import NoReturn

from jaxkern.grammar._frontends.regex.tree import (
    Anchor,
    Assertion,
    Choice,
    LookAround,
    Regex,
    Repeat,
    Sequence,
    Tree,
    position_in,
    width,
)
from jaxkern.grammar._limits import GrammarError, LimitError, UnenforceableError, spend
from jaxkern.grammar._regular import charset, unicode
from jaxkern.grammar._regular.charset import EVERY, CharSet

MAX_GROUP_DEPTH = 100


_NEWLINE = charset.single("\n")
# Python's `$` also matches before a newline that ends the text.
_DOLLAR = LookAround(
    Sequence((Repeat(_NEWLINE, 0, 1), Anchor(Assertion.END))), behind=False, negated=False
)
_CONTROL_ESCAPES = {"f": 12, "n": 10, "r": 13, "t": 9, "v": 11}
_QUANTIFIER = re.compile(r"[*+?]|\{(?=[0-9,])([0-9]*+)(,?)([0-9]*+)\}")
_FLAGS = re.compile(r"\?([aimsux]*)(?:-([imsx]+))?([:)])")
# Unlike Python, ECMA-262 lets the flags end with the dash, as in (?i-:a).
_ECMA_FLAGS = re.compile(r"\?(?!-:)([aimsux]*)(?:-([imsx]+|(?=:)))?([:)])")
_GROUP_NAME = re.compile(r"\?P?<([^>]*)>")
# A backslash hides the character that would end a comment.
_GROUP_COMMENT = re.compile(r"(?:[^)\\]|\\.)*+\)", re.DOTALL)
_VERBOSE_GAP = re.compile(r"[ \t\n\r\f\v]+|#(?:[^\n\\]|\\.)*+", re.DOTALL)
_POSIX_BRACKET = re.compile(r"\[(?::\^?[A-Za-z<>]{1,20}:|\.(?:\w[\w-]{0,30}|[^]\\])\.|=[^]\\]=)\]")
# A `]` with a repeat after it was meant to end the outer set, as it does here.
_NESTED_SET = re.compile(r"\[(?:[^][\\]|\\.)++\](?![*+?{])", re.DOTALL)
# A doubled mark with an operand after it. Elsewhere, as in `[+--]` or `[&&!]`, it is no operator.
_SET_OPERATOR = re.compile(r"(&&|--|~~|\|\|)(?=[^\W_]|\[(?!\])|\\[A-Za-z])")
# What Perl, PCRE or Rust reads as a repeat, or as a kind of boundary.
_FOREIGN_BRACES = re.compile(
    r"\{ *+(?:[0-9]++ *+(?:, *+[0-9]*+)?|, *+[0-9]++) *+\}|(?<=\\[bB])\{[a-z-]++\}"
)
_compiled = functools.cache(re.compile)  # Several times as quick as the cache that `re` has.
_UNSUPPORTED_GROUPS = {
    ("?P=", "?("): "a back-reference",
    ("?>",): "an atomic group",
}


def parse(pattern: str, *, ecma: bool) -> Regex:
    parser = _Parser(pattern, ecma)
    try:
        spend(len(pattern) // 16)
        tree = parser.choice()
    except LimitError as error:
        raise LimitError(f"{error}, {position_in(pattern, parser.at)}") from None
    if parser.at < len(pattern):
        parser.fail("unbalanced parenthesis", parser.at)
    return Regex(pattern, ecma, tree, parser.largest_repeat[1])


class _Parser:
    def __init__(self, pattern: str, ecma: bool) -> None:
        self.pattern, self.ecma = pattern, ecma
        self.at = 0
        self.flags: set[str] = set()
        self.depth = 0
        self.has_items = False
        self.group_names: set[str] = set()
        self.largest_repeat: tuple[int, int | None] = (1, None)  # Its count and its position.
        self.open_brackets = 0  # Each `\[` outside a class, less each `]` that has closed one.
        self.paired_unescaped = False  # A later `\]` with no partner shows that this was wrong.
        # What the classes so far would be in another dialect, and where, if a `]` is left over.
        self.unclosed: tuple[str, int] | None = None

    def fail(self, problem: str, at: int, error: type[GrammarError] = GrammarError) -> NoReturn:
        raise error(f"{problem} {position_in(self.pattern, at)}")

    def refuse(self, feature: str, at: int) -> NoReturn:
        self.fail(f"{feature} is not supported,", at, UnenforceableError)

    def take(self, text: str) -> bool:
        found = self.pattern.startswith(text, self.at)
        self.at += len(text) * found
        return found

    def take_match(self, regex: str | re.Pattern[str]) -> re.Match[str] | None:
        found = _compiled(regex).match(self.pattern, self.at)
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
            spend(4)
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
            if self.pattern[start] in "*+?{" and (quantifier := self.take_match(_QUANTIFIER)):
                if not parts or isinstance(parts[-1], Anchor) or parts[-1] is _DOLLAR:
                    self.fail("nothing to repeat", start)
                if isinstance(parts[-1], Repeat):
                    self.fail("multiple repeat", start)
                parts[-1] = self.repeat(parts[-1], quantifier)
            elif (item := self.item()) is not None:
                self.has_items = True
                parts.append(item)
                chars = item.chars if isinstance(item, Anchor) else item
                spend(2 * charset.weight(chars) if isinstance(chars, int) else 0)
        return Sequence(tuple(parts))

    def repeat(self, body: Tree, quantifier: re.Match[str]) -> Repeat:
        start = quantifier.start()
        if self.take("+"):
            self.refuse("a possessive repeat", start)
        lazy = self.take("?")
        if (mark := quantifier[0]) in "*+?":
            return Repeat(body, int(mark == "+"), 1 if mark == "?" else None, lazy)
        low, comma, high = quantifier.groups()
        if self.ecma and not low:
            self.refuse("{,n}, which validators read in different ways,", start)
        if max(len(low), len(high)) > 10:
            self.at = start
            raise LimitError("the repeat count is past the limit")
        least = int(low or 0)
        most = int(high) if high else None if comma else least
        if most is not None and most < least:
            self.fail("min repeat greater than max repeat", start)
        if (most or least) > self.largest_repeat[0]:
            self.largest_repeat = (most or least, start)
        return Repeat(body, least, most, lazy)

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
            return Anchor(
                Assertion.LINE_START if character == "^" else Assertion.LINE_END, line_ends
            )
        if character == "^":
            return Anchor(Assertion.START)
        if character == "$":
            return Anchor(Assertion.END) if self.ecma else _DOLLAR
        if character == "]":
            self.closing_bracket(escaped=False)
        if character == "{" and self.ecma and _FOREIGN_BRACES.match(self.pattern, start):
            self.refuse("a brace that validators read in different ways", start)
        if character != "\\":
            return self.folded(charset.single(character))
        self.open_brackets += self.pattern.startswith("[", self.at)
        if self.pattern.startswith("]", self.at):
            self.closing_bracket(escaped=True)
        if anchor := self.take_match("[bB]" if self.ecma else "[bBAZz]"):
            if anchor[0] in "bB":
                assertion = (
                    Assertion.WORD_BOUNDARY if anchor[0] == "b" else Assertion.NOT_WORD_BOUNDARY
                )
                return Anchor(assertion, self.named_class("w"))
            return Anchor(Assertion.START if anchor[0] == "A" else Assertion.END)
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
        if look := self.take_match(r"\?(<?)([=!])"):
            pass
        elif flags := self.take_match(_ECMA_FLAGS if self.ecma else _FLAGS):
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
            self.at = start
            raise LimitError(f"groups nest past the limit of {MAX_GROUP_DEPTH}")
        body = self.choice()
        if not self.take(")"):
            self.fail("missing ), unterminated group", start)
        self.depth -= 1
        self.flags = outer
        if not look:
            return body
        if look[1] and not self.ecma and len(set(width(body))) > 1:
            self.fail("look-behind requires a fixed width,", start)
        return LookAround(body, behind=bool(look[1]), negated=look[2] == "!")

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
        if self.ecma and self.pattern.startswith("]", first):
            self.unclosed = ("an unescaped ] as a set's first member", first)
        # In Python a leading ] is a member. In ECMA-262 it ends an empty class.
        while (self.at == first and not self.ecma) or not self.take("]"):
            begin = self.at
            low, chars = self.class_member(start)
            high: int | None = low
            self.check_set_operator()
            if self.take_match(r"-(?!\])"):
                high, more = self.class_member(start)
                if self.ecma and (low is None or high is None):
                    chars |= more | charset.single("-")
                elif low is None or high is None or high < low:
                    self.fail("bad character range", begin)
                self.check_set_operator()
            if low is None or high is None:
                named |= chars
            else:
                listed |= charset.span(low, high)
            spend(8 + (charset.weight(listed) + charset.weight(named) + charset.weight(chars)) // 8)
        chars = self.folded(listed) | named
        return ~chars if negated else chars

    def class_member(self, class_start: int) -> tuple[int | None, CharSet]:
        """A code point, or None for a named class, and the set that it stands for."""
        start = self.at
        character = self.next_character("unterminated character set", class_start)
        if character == "[":
            self.inner_bracket(start)
        if character != "\\":
            code_point = ord(character)
        elif (chars := self.class_escape(start)) is not None:
            return None, chars
        else:
            code_point = 8 if self.take("b") else self.character_escape(start)
        return code_point, charset.span(code_point, code_point)

    def inner_bracket(self, at: int) -> None:
        """A `[` in a class is a plain character, unless it opens another dialect's syntax."""
        if found := _POSIX_BRACKET.match(self.pattern, at):
            self.refuse(f"the POSIX class {found[0]}", at)
        if _NESTED_SET.match(self.pattern, at):
            self.unclosed = ("a nested set", at)

    def closing_bracket(self, *, escaped: bool) -> None:
        r"""A `]` outside a class is a plain character, unless it was meant to close one.

        The last `]` of `[a-z-[aeiou]]` was. That of `\[[^[\]]*]` pairs with the `\[`.
        """
        if self.open_brackets:
            self.open_brackets -= 1
            self.paired_unescaped |= bool(self.unclosed) and not escaped
        elif self.unclosed and (self.paired_unescaped or not escaped):
            self.refuse(*self.unclosed)

    def check_set_operator(self) -> None:
        # Only the `regex` package has `||`, and no validator of JSON Schema reads it that way.
        found = _SET_OPERATOR.match(self.pattern, self.at)
        if found and not (self.ecma and found[1] == "||"):
            self.refuse(f"the set operator {found[1]}", self.at)

    def class_escape(self, start: int) -> CharSet | None:
        if escape := self.take_match("[dswDSW]"):
            chars = self.named_class(escape[0].lower())
        elif escape := self.take_match(r"[pP](?:\{([^}]*)\}|([A-Z]))"):
            found = unicode.property_class(escape[1] or escape[2] or "")
            if found is None:
                known = "a general category, a script or an emoji property"
                self.refuse(f"\\{escape[0]}, which is not {known},", start)
            if self.ecma and escape[0][0] == "P":  # ECMA-262 takes the complement first.
                return self.folded(~found)
            chars = self.folded(found)
        else:
            return None
        return ~chars if escape[0][0].isupper() else chars

    def named_class(self, letter: str) -> CharSet:
        # ECMA-262 has neither flag, so a pattern that sets one means what Python does by it.
        if self.ecma and self.flags.isdisjoint("au"):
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
        if cased.bit_length() > 0x80:
            spend(200 + 12 * charset.weight(cased))
        else:  # Single letters are in `other_cases`' cache.
            spend(150 if cased & (cased - 1) else 20)
        return chars | unicode.other_cases(cased, "a" in self.flags) & foldable
