"""Turns an NFA into the table of a deterministic pushdown automaton."""

from jaxkern.grammar._passes.determinize.subsets import Conflict, determinize

__all__ = ["Conflict", "determinize"]
