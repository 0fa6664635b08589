"""Earley's recogniser, and random derivations, for context-free grammars in BNF.

A grammar maps each name to its alternatives, which are tuples of symbols. A symbol is a name, or a
terminal: anything else, which to the recogniser is a container of characters.
"""

import collections
import math

MAX_DERIVATION = 100_000  # symbols. A few rules can make one that would never be finished.


def accepts(rules, start, text):
    # An item is a name, the symbols that it has left, and the position where it began.
    waiting = []
    items = {(start, body, 0) for body in rules[start]}
    for position in range(len(text) + 1):
        waiting.append(collections.defaultdict(list))
        pending, scanned, empty = list(items), set(), set()
        while pending:
            name, body, origin = pending.pop()
            found = []
            if not body:
                found = waiting[origin][name]
                if origin == position:
                    empty.add(name)
            elif isinstance(body[0], str):
                if not waiting[position][body[0]]:
                    found = [(body[0], option, position) for option in rules[body[0]]]
                waiting[position][body[0]].append((name, body[1:], origin))
                if body[0] in empty:
                    found.append((name, body[1:], origin))
            elif position < len(text) and text[position] in body[0]:
                scanned.add((name, body[1:], origin))
            pending += set(found) - items
            items.update(found)
        if position < len(text):
            items = scanned
    return (start, (), 0) in items


class Deriver:
    """Draws lists of terminals from a grammar."""

    def __init__(self, rules, start):
        self._rules, self._start = rules, start
        self._sizes = dict.fromkeys(rules, math.inf)  # Of each rule's smallest derivation.
        while (sizes := {name: self._smallest(name) for name in rules}) != self._sizes:
            self._sizes = sizes

    def _size(self, body):
        return 1 + sum(self._sizes[symbol] if isinstance(symbol, str) else 1 for symbol in body)

    def _smallest(self, name):
        return min(map(self._size, self._rules[name]), default=math.inf)

    def __bool__(self):
        return self._sizes[self._start] < MAX_DERIVATION

    def derive(self, rng, choices):
        """Makes that many choices freely, anywhere in the text, and the rest to be short."""
        root = [self._start]
        open_places = [(root, 0)]
        while open_places:
            parent, index = open_places.pop(rng.randrange(len(open_places)))
            options = [b for b in self._rules[parent[index]] if self._size(b) < MAX_DERIVATION]
            if choices <= 0:
                smallest = self._sizes[parent[index]]
                options = [body for body in options if self._size(body) == smallest]
            choices -= len(options) > 1
            parent[index] = node = list(rng.choice(options))
            open_places += [(node, i) for i, symbol in enumerate(node) if isinstance(symbol, str)]
        terminals, pending = [], [root]
        while pending:
            node = pending.pop()
            if isinstance(node, list):
                pending += reversed(node)
            else:
                terminals.append(node)
        return terminals
