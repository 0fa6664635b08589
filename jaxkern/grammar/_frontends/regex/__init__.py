"""The regex front end: `parser` makes a syntax tree, and `thompson` makes its language."""

from jaxkern.grammar._frontends.regex.thompson import full_match, search

__all__ = ["full_match", "search"]
