"""A slow mask, token by token on the host, that shares no table or shortcut with the kernels.

It runs a grammar's nondeterministic NFA, with a whole stack for each way to read the text, and
finds shortest completions by search.
"""

import functools
import math

BYTES = 2**256 - 1  # The symbols above these are special tokens, which the oracle never takes.


class Oracle:
    def __init__(self, grammar, vocab):
        self.nfa, self.vocab = grammar._automaton.nfa, vocab
        # A stack is a tuple of frames, and a frame is a state and its count.
        self.stacks = frozenset([((self.nfa.start, 0),)])
        self.step = functools.cache(self._step)
        self.rest = functools.cache(self._rest)

    def closure(self, state):
        states = [state]
        for state in states:
            states += [to for to in self.nfa.epsilons.get(state, ()) if to not in states]
        return states

    def entered(self, target, count):
        return target, count + (target in self.nfa.counted)

    def _step(self, stacks, byte):
        nfa, after = self.nfa, set()
        for *below, (top, count) in stacks:
            for state in self.closure(top):
                for symbols, target in nfa.edges[state]:
                    if not symbols >> byte & 1:
                        continue
                    if not below or target not in nfa.ends:
                        after.add((*below, self.entered(target, count)))
                    elif count <= nfa.ends[target]:
                        after.add(tuple(below))
                for rule, target in nfa.calls.get(state, ()):
                    for symbols, inside in nfa.edges[rule]:
                        if symbols >> byte & 1:
                            after.add((*below, self.entered(target, count), (inside, 0)))
        return frozenset(after)

    def _rest(self, frame, limit=32):
        """The shortest text that ends the frame's rule within its count, if under `limit` bytes."""
        nfa, seen = self.nfa, set()
        by_length = [[frame], *([] for _ in range(limit))]
        for length, frames in enumerate(by_length):
            for state, count in frames:
                if (state, count) in seen:
                    continue
                seen.add((state, count))
                if count <= nfa.ends.get(state, -1):
                    return length
                moves = [(1, to) for symbols, to in nfa.edges[state] if symbols & BYTES]
                for rule, to in nfa.calls.get(state, ()) if length + 2 <= limit else ():
                    inner = [self.rest((s, 0), limit - length - 1) for _, s in nfa.edges[rule]]
                    moves.append((1 + min(inner, default=math.inf), to))
                frames += [(to, count) for to in nfa.epsilons.get(state, ())]
                for cost, to in moves:
                    if length + cost <= limit:
                        by_length[length + cost].append(self.entered(to, count))
        return math.inf

    def need(self, stacks=None):
        stacks = self.stacks if stacks is None else stacks
        return min((sum(map(self.rest, stack)) for stack in stacks), default=math.inf)

    def after(self, token):
        return functools.reduce(self.step, self.vocab.tokens[token], self.stacks)

    def allowed(self, tokens_left):
        stops = set(self.vocab.stop_tokens)
        texts = {token for token, text in enumerate(self.vocab.tokens) if text} - stops
        fitting = {token for token in texts if self.need(self.after(token)) + 2 <= tokens_left}
        return fitting | (stops if self.need() == 0 else set())

    def take(self, token):
        if token not in self.vocab.stop_tokens:
            self.stacks = self.after(token)
