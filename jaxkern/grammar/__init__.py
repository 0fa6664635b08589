"""Grammars, and their compiler: plain Python and NumPy, with no knowledge of JAX."""

from jaxkern.grammar._grammar import Grammar
from jaxkern.grammar._limits import GrammarError

__all__ = ["Grammar", "GrammarError"]
