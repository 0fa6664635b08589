"""Sets of Unicode characters, held as Python ints so that `&`, `|` and `~` are the set algebra.

Bit i stands for the i-th Unicode scalar value, so surrogates have no bit. The last value is the
sign bit, which keeps a complement such as `[^a]` a small negative number.
"""

import functools
from collections.abc import Iterable
from typing import TypeAlias, TypeVar

from jaxkern.grammar._limits import STEPS_AT_ONCE, spend

CharSet: TypeAlias = int
T = TypeVar("T")

LAST_CODE_POINT = 0x10FFFF
_FIRST_SURROGATE = 0xD800
_SURROGATES = 0x800
_BELOW_SURROGATES = (1 << _FIRST_SURROGATE) - 1
_CODE_POINTS = (1 << (LAST_CODE_POINT + 1)) - 1

EVERY: CharSet = -1


def span(first: int, last: int) -> CharSet:
    """The characters with code points from `first` to `last`, both included."""
    start, stop = _scalars_below(first), _scalars_below(last + 1)
    if last == LAST_CODE_POINT:
        return -(1 << start)
    return (1 << stop) - (1 << start)


def _scalars_below(code_point: int) -> int:
    if code_point <= _FIRST_SURROGATE:
        return code_point
    return max(_FIRST_SURROGATE, code_point - _SURROGATES)


@functools.lru_cache(maxsize=1024)
def single(character: str) -> CharSet:
    return span(ord(character), ord(character))


def only_member(chars: CharSet) -> str | None:
    """The character of a set that has just one."""
    if chars <= 0 or chars.bit_count() > 1:
        return None
    return chr(code_point_bits(chars).bit_length() - 1)


def of(characters: Iterable[str]) -> CharSet:
    chars = 0
    for character in characters:
        chars |= single(character)
    return chars


def code_point_bits(chars: CharSet) -> int:
    """The same set as a non-negative int in which bit c stands for code point c."""
    low = chars & _BELOW_SURROGATES
    high = (chars >> _FIRST_SURROGATE) << (_FIRST_SURROGATE + _SURROGATES)
    return (low | high) & _CODE_POINTS


def weight(chars: CharSet) -> int:
    """The steps to charge for making or keeping a set, which grows with its highest character."""
    return chars.bit_length() >> 10


def partition(labelled: Iterable[tuple[int, T]]) -> list[tuple[int, tuple[T, ...]]]:
    """Splits overlapping sets into disjoint blocks, each with the labels of the sets it is in.

    `[a-c]` labelled x and `[b-d]` labelled y give `[bc]` (x, y), `[a]` (x) and `[d]` (y).
    """
    blocks: list[int] = []
    labels: list[list[T]] = []
    seen = steps = 0
    block_weight = 8
    for members, label in labelled:
        if overlap := members & seen:
            steps += 1 + len(blocks) * block_weight // 32
            if steps > STEPS_AT_ONCE:
                spend(steps)
                steps = 0
            for index, block in enumerate(blocks):
                if common := block & overlap:
                    if common != block:
                        blocks[index] = common
                        blocks.append(block ^ common)
                        labels.append(labels[index].copy())
                    labels[index].append(label)
                    overlap ^= common
                    if not overlap:
                        break
        if fresh := members & ~seen:
            blocks.append(fresh)
            labels.append([label])
            seen |= fresh
            block_weight = 8 + weight(seen)
            steps += block_weight // 16
    spend(steps)
    return list(zip(blocks, map(tuple, labels), strict=True))


# Most tokens hold none of these, and where a grammar takes any text without them, a length check
# settles those tokens. They end a JSON string, a line, or a usual marker such as `</think>`
# or `[TOOL_CALLS]`.
NOT_PLAIN = "".join(map(chr, range(0x20))) + '"\\>]`\x7f\u2028\u2029'
PLAIN: CharSet = ~of(NOT_PLAIN)
