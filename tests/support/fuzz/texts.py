"""Random texts of a grammar, from walks over its table."""

import numpy as np

from jaxkern.grammar import _table as t


def _step(words, entry, count, seen, owed, stack):
    """The state, count, set, need outside the state and stack after an entry. None if dead."""
    while entry & t.KIND_MASK == t.GUARD:
        value, entry, beyond, kind = words[entry >> t.PAYLOAD_SHIFT :][:4]
        if kind == t.COUNT_AT_MOST:
            entry = entry if count <= value else beyond
        elif kind == t.NOT_IN_SET:
            entry = beyond if value in seen else entry
        else:
            owed += beyond
            if kind == t.ADD_TO_SET:
                seen |= {value}
            elif kind == t.OPEN_SET:
                entry = value << t.PAYLOAD_SHIFT | t.PUSH
            elif kind == t.CLOSE_SET and not seen.issuperset(range(value)):
                return None
    if entry == t.DEAD:
        return None
    count += bool(entry & t.COUNTS)
    kind, payload = entry & t.KIND_MASK, entry >> t.PAYLOAD_SHIFT
    if kind == t.MOVE:
        return payload, count, seen, owed, stack
    if kind == t.PUSH:
        owed += words[payload + t.NEED_AFTER]
        return words[payload + t.CALLEE], 0, frozenset(), owed, (*stack, (payload, count, seen))
    call, count, seen = stack[-1]
    pairs = words[words[call + t.RETURNS] :][: 2 * words[call + t.RETURN_COUNT]]
    state = dict(zip(pairs[::2], pairs[1::2], strict=True))[payload]
    return state, count, seen, owed - words[call + t.NEED_AFTER], stack[:-1]


def _random_text(rng, grammar, length, checks_needs):
    """Wanders for `length` bytes and then heads for the end. None if that is far off."""
    table = grammar._automaton.table
    words, columns = table.data, table[t.COLUMNS : t.COLUMNS + 256]
    state, *rest = words[t.START], 0, frozenset(), 0, ()
    text = bytearray()

    def distance(move):
        state, _, _, owed, _ = move[1]
        return words[state + t.NEED] + owed

    while len(text) < length + 200:
        entries = table[words[state + t.ROW] + columns]
        if 0 <= words[state + t.SYMBOL] < 256:
            entries[words[state + t.SYMBOL]] = words[state + t.ENTRY]
        steps = [(e, _step(words, e, *rest)) for e in sorted(set(entries.tolist()))]
        moves = [move for move in steps if move[1]]
        if checks_needs:
            need, is_complete = (
                distance((None, (state, *rest))),
                words[state + t.FLAGS] & t.ACCEPTING,
            )
            nearest = min(map(distance, moves), default=need)
            assert need == 0 if is_complete else 0 <= nearest < need, f"a wrong need after {text}"
        if words[state + t.FLAGS] & t.ACCEPTING and (len(text) >= length or not moves):
            return text.decode()
        assert moves, f"stuck after {text}"
        entry, (state, *rest) = (
            rng.choice(moves) if len(text) < length else min(moves, key=distance)
        )
        text.append(rng.choice(np.flatnonzero(entries == entry).tolist()))
    return None


def random_texts(rng, grammar, lengths, *, checks_needs=False):
    """With `checks_needs`, some byte must lower the need at each step, as a budget counts on."""
    texts = [_random_text(rng, grammar, n, checks_needs) for n in lengths] if grammar else []
    return [text for text in texts if text is not None]
