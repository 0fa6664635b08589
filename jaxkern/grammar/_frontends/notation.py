"""What the GBNF and Lark front ends share: the text of a grammar file, and small parts of rules."""

from collections.abc import Collection, Iterable
from typing import NoReturn

from jaxkern.grammar import _ir as ir
from jaxkern.grammar._limits import GrammarError, shown, spend
from jaxkern.grammar._regular import charset

REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Source:
    """A grammar's text, without the byte-order mark and the CRLF that an editor may add."""

    def __init__(self, text: str) -> None:
        spend(len(text) // 16)
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            self.fail(f"U+{ord(self.text[error.start]):04X} is not a character", error.start)

    def fail(self, problem: str, at: int, error: type[GrammarError] = GrammarError) -> NoReturn:
        line, column = self.text.count("\n", 0, at) + 1, at - self.text.rfind("\n", 0, at)
        raise error(f"line {line}, column {column}: {problem}") from None


def check_start(start: str, rules: Collection[str]) -> None:
    if start not in rules:
        raise GrammarError(
            f"the grammar has no rule {shown(start)} to start from; its rules are "
            f"{shown(list(rules))}"
        )


def one_of(options: Iterable[ir.Expression]) -> ir.Expression:
    listed = tuple(options)
    return listed[0] if len(listed) == 1 else ir.Choice(listed)


def one_character(chars: charset.CharSet) -> ir.Expression:
    """A set of one is written as text, which is where the compiler looks for brackets."""
    character = charset.only_member(chars)
    return ir.Text(character) if character else ir.Characters(chars)
