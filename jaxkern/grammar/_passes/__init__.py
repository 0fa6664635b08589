"""The passes that take a grammar to its table. `_automaton.py` runs them in order."""
