"""The passes that lower the rule IR to an NFA, in which a call pushes and pops on bytes of its own.

    sum  ::= sum "+" term | term        term ::= "-" term | "(" sum ")" | [0-9]

`build` makes each rule a small automaton over *atoms*, which are leaves and references, and inlines
short rules. `loops` turns left and tail recursion into loops, and `brackets` cuts out what lies
between brackets:

    sum  ::= term ("+" term)*           term ::= "-"* (B | [0-9])           B ::= "(" sum ")"

Only B recurses now, and B can have a stack frame. `flatten` inlines the rest where that makes it
smaller. `expand` writes a copy of a rule in place of each reference that remains, and a call in
place of each bracket. `unroll` makes those copies, and cuts off any recursion that is left.
"""

from jaxkern.grammar._passes.rules.automata import Bracket
from jaxkern.grammar._passes.rules.build import Rules, build, place_of, with_flat_frames
from jaxkern.grammar._passes.rules.expand import Expansion

__all__ = ["Bracket", "Expansion", "Rules", "build", "place_of", "with_flat_frames"]
