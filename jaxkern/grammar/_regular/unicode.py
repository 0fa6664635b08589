"""Named sets of characters, built on first use.

They come from the running Python's Unicode database. That has no scripts and no emoji, so those
come from the `regex` package.
"""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxkern.grammar._limits import spend
from jaxkern.grammar._regular import charset
from jaxkern.grammar._regular.charset import EVERY, CharSet

_CATEGORY_NAMES = {
    "L": "Letter",
    "Lu": "Uppercase_Letter",
    "Ll": "Lowercase_Letter",
    "Lt": "Titlecase_Letter",
    "Lm": "Modifier_Letter",
    "Lo": "Other_Letter",
    "LC": "Cased_Letter",
    "M": "Mark",
    "Mn": "Nonspacing_Mark",
    "Mc": "Spacing_Mark",
    "Me": "Enclosing_Mark",
    "N": "Number",
    "Nd": "Decimal_Number",
    "Nl": "Letter_Number",
    "No": "Other_Number",
    "P": "Punctuation",
    "Pc": "Connector_Punctuation",
    "Pd": "Dash_Punctuation",
    "Ps": "Open_Punctuation",
    "Pe": "Close_Punctuation",
    "Pi": "Initial_Punctuation",
    "Pf": "Final_Punctuation",
    "Po": "Other_Punctuation",
    "S": "Symbol",
    "Sm": "Math_Symbol",
    "Sc": "Currency_Symbol",
    "Sk": "Modifier_Symbol",
    "So": "Other_Symbol",
    "Z": "Separator",
    "Zs": "Space_Separator",
    "Zl": "Line_Separator",
    "Zp": "Paragraph_Separator",
    "C": "Other",
    "Cc": "Control",
    "Cf": "Format",
    "Cs": "Surrogate",
    "Co": "Private_Use",
    "Cn": "Unassigned",
}
_EMOJI_PROPERTIES = {
    *("Emoji", "Emoji_Component", "EComp", "Emoji_Modifier", "EMod", "Emoji_Modifier_Base"),
    *("EBase", "Emoji_Presentation", "EPres", "Extended_Pictographic", "ExtPict"),
}
_SCRIPT = re.compile(r"(?:(sc|Script|scx|Script_Extensions)=)?([A-Za-z_]+)")
_STEPS_FOR_A_SCAN = 25_000  # Of every character.

_CASED_END = 0x20000  # No character past the first two planes has a case.
MAY_HAVE_CASE: CharSet = (1 << _CASED_END) - 1
# Python takes Turkish's dotted and dotless i for the English one, and ECMA-262 does not.
ECMA_MAY_HAVE_CASE = MAY_HAVE_CASE & ~charset.of("\u0130\u0131")

ASCII_CLASSES = {
    "d": charset.span(0x30, 0x39),
    "s": charset.of(" \t\n\r\f\v"),
    "w": charset.of("0123456789_") | charset.span(0x41, 0x5A) | charset.span(0x61, 0x7A),
}
ECMA_LINE_ENDS = charset.of("\n\r\u2028\u2029")
_ECMA_SPACE = (
    ASCII_CLASSES["s"]
    | ECMA_LINE_ENDS
    | charset.of("\xa0\u1680\u202f\u205f\u3000\ufeff")
    | charset.span(0x2000, 0x200A)
)
ECMA_CLASSES = ASCII_CLASSES | {"s": _ECMA_SPACE}


def _every_character() -> str:
    """Indexed as the bits of a CharSet are."""
    code_points = np.r_[0:0xD800, 0xE000 : charset.LAST_CODE_POINT + 1]
    return code_points.astype("<u4").tobytes().decode("utf-32-le")


def _from_flags(flags: npt.NDArray[np.bool_]) -> CharSet:
    if flags[-1]:
        return ~_from_flags(~flags)
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def _found_by(finditer: Callable[[str], Iterable[Any]]) -> CharSet:
    """The characters in the matches of a pattern, which may be `re`'s or `regex`'s."""
    characters = _every_character()
    flags = np.zeros(len(characters), np.bool_)
    for run in finditer(characters):
        flags[run.start() : run.end()] = True
    return _from_flags(flags)


@functools.cache
def python_class(letter: str) -> CharSet:
    r"""What `\d`, `\s` or `\w` matches in `re`."""
    return _found_by(re.compile(rf"\{letter}+").finditer)


@functools.cache
def _categories() -> npt.NDArray[np.bytes_]:
    return np.frombuffer("".join(map(unicodedata.category, _every_character())).encode(), "S2")


def property_class(name: str) -> CharSet | None:
    r"""What `\p{name}` matches, or None if it is not a property that is known here."""
    if name in _EMOJI_PROPERTIES:
        return _class_in_regex(name)
    script = _SCRIPT.fullmatch(name)
    name = re.sub(r"^(gc|General_Category)=", "", name)
    if name in ("Any", "ASCII"):
        return EVERY if name == "Any" else charset.span(0, 0x7F)
    for short, long in _CATEGORY_NAMES.items():
        if name in (short, long):
            return _category_class(short)
    return _class_in_regex(f"{script[1] or 'Script'}={script[2]}") if script else None


@functools.lru_cache(maxsize=256)
def _class_in_regex(name: str) -> CharSet | None:
    import regex  # Few patterns need it, and it is slow to import.

    spend(_STEPS_FOR_A_SCAN)
    try:
        pattern = regex.compile(rf"\p{{{name}}}+")
    except regex.error:
        return None
    return _found_by(pattern.finditer)


@functools.cache
def _category_class(short: str) -> CharSet:
    parts = [part for part in _CATEGORY_NAMES if part.startswith(short)]
    wanted = np.array(["Lu", "Ll", "Lt"] if short == "LC" else parts, "S2")
    return _from_flags(np.isin(_categories().view("u2"), wanted.view("u2")))


@functools.cache
def _case_groups(ascii_only: bool) -> list[CharSet]:
    """The sets of characters that `re.IGNORECASE` does not tell apart."""
    characters = _every_character()[: 0x80 if ascii_only else _CASED_END]
    groups: dict[str, list[str]] = {}
    for character in characters:
        if character.lower() != character or character.upper() != character:
            groups.setdefault(character.lower()[0].upper(), []).append(character)
    return [charset.of(group) for group in groups.values() if len(group) > 1]


@functools.lru_cache(maxsize=1024)
def other_cases(chars: CharSet, ascii_only: bool) -> CharSet:
    others = 0
    for group in _case_groups(ascii_only):
        if chars & group:
            others |= group
    return others
