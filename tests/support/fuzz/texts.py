"""Random texts of a grammar, from walks over its table."""

import numpy as np

from jaxkern.grammar import _table as t


def _step(words, entry, count, stack):
    """The state, count and stack after an entry, or None if it is dead."""
    while entry & t.KIND_MASK == t.GUARD:
        guard = entry >> t.PAYLOAD_SHIFT
        entry = words[guard + (t.WITHIN if count <= words[guard + t.MAX_COUNT] else t.BEYOND)]
    if entry == t.DEAD:
        return None
    count += bool(entry & t.COUNTS)
    kind, payload = entry & t.KIND_MASK, entry >> t.PAYLOAD_SHIFT
    if kind == t.MOVE:
        return payload, count, stack
    if kind == t.PUSH:
        return words[payload + t.CALLEE], 0, (*stack, (payload, count))
    call, count = stack[-1]
    pairs = words[words[call + t.RETURNS] :][: 2 * words[call + t.RETURN_COUNT]]
    return dict(zip(pairs[::2], pairs[1::2], strict=True))[payload], count, stack[:-1]


def _random_text(rng, grammar, length):
    """Wanders for `length` bytes and then heads for the end. None if that is far off."""
    table = grammar._automaton.table
    words, columns = table.data, table[t.COLUMNS : t.COLUMNS + 256]
    state, count, stack = words[t.START], 0, ()
    text = bytearray()

    def distance(move):
        state, _, stack = move[1]
        return words[state + t.NEED] + sum(words[call + t.NEED_AFTER] for call, _ in stack)

    while len(text) < length + 200:
        entries = table[words[state + t.ROW] + columns]
        if 0 <= words[state + t.SYMBOL] < 256:
            entries[words[state + t.SYMBOL]] = words[state + t.ENTRY]
        steps = [(e, _step(words, e, count, stack)) for e in sorted(set(entries.tolist()))]
        moves = [move for move in steps if move[1]]
        if words[state + t.FLAGS] & t.ACCEPTING and (len(text) >= length or not moves):
            return text.decode()
        assert moves, f"stuck after {text}"
        entry, (state, count, stack) = (
            rng.choice(moves) if len(text) < length else min(moves, key=distance)
        )
        text.append(rng.choice(np.flatnonzero(entries == entry).tolist()))
    return None


def random_texts(rng, grammar, lengths):
    texts = [_random_text(rng, grammar, length) for length in lengths] if grammar else []
    return [text for text in texts if text is not None]
