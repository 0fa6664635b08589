"""The regex front end: `parser` makes a tree, `thompson` an NFA, and `subsets` its language."""

from jaxkern.grammar._frontends.regex.parser import parse
from jaxkern.grammar._frontends.regex.subsets import language_of
from jaxkern.grammar._regular.languages import Language

__all__ = ["full_match", "language_of", "parse", "search"]


def full_match(pattern: str) -> Language:
    """The texts that Python's `re.fullmatch` accepts. For the compiler's own patterns."""
    return language_of(parse(pattern, ecma=False))


def search(pattern: str) -> Language:
    """The texts in which an ECMA-262 pattern, with the `u` flag, finds a match."""
    parsed = parse(pattern, ecma=True)
    with parsed.blamed():
        return language_of(parsed)
