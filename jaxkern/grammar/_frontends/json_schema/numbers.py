"""The ways to write the numbers of a shape.

Each text is within the bounds both as an exact decimal and once it is parsed to float64.
"""

import functools
import math
import sys
from collections.abc import Iterator
from fractions import Fraction

from jaxkern.grammar._frontends import regex
from jaxkern.grammar._frontends.json_schema.shapes import ANY_NUMBER, Bound, Number
from jaxkern.grammar._limits import cached, spend
from jaxkern.grammar._regular import charset, languages
from jaxkern.grammar._regular.charset import CharSet
from jaxkern.grammar._regular.languages import NO_TEXT, Language

MAX_MODULUS = 1024
_EXACT_INTEGERS = 1 << 53
# Up to this many digits, distinct decimals are distinct as float64.
_FAITHFUL_DIGITS = 15
_MAX_EXPONENT = 308
_DIGITS = [(digit, charset.single(str(digit))) for digit in range(10)]
_POINT, _MINUS = charset.of("."), charset.of("-")

_pattern = functools.lru_cache(maxsize=64)(regex.full_match)


def can_enforce_step(step: Fraction) -> bool:
    return int(_decimal(step).replace(".", "").strip("0")) <= MAX_MODULUS


def integers_of(shape: Number, most: int) -> dict[float, Number] | None:
    """Each of its values as a shape. None unless they are integers, and about `most` at most."""
    step = shape.multiple_of
    if not (shape.low and shape.high and step and step.denominator == 1):
        return None
    first, last = math.ceil(shape.low.value / step), math.floor(-shape.high.value / step)
    # Either end may be excluded, so there may be two fewer.
    if last - first > most + 1 or max(-first, last) * step >= _EXACT_INTEGERS:
        return None
    return {
        float(value): point
        for value in (step * n for n in range(first, last + 1))
        if (point := shape.intersect(Number(Bound(value, False), Bound(-value, False))))
    }


@cached
def language_of(shape: Number) -> Language:
    if shape == ANY_NUMBER:
        return _pattern(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
    spend(100)
    language = _plain(shape, with_point=False)
    if not shape.integer:
        language |= _plain(shape, with_point=True)
    if shape.multiple_of and not (shape.integer and shape.multiple_of == 1):
        language &= _multiples(shape.multiple_of)
    for step in sorted(shape.not_multiple_of):
        language -= _multiples(step)
    # A longer text could round onto a multiple, or off one.
    if shape.not_multiple_of:
        language &= _pattern(rf"-?(\.?[0-9]){{1,{_FAITHFUL_DIGITS}}}")
    elif shape.multiple_of and not shape.integer:
        language &= _pattern(rf"-?([0-9]+|(\.?[0-9]){{1,{_FAITHFUL_DIGITS}}})")
    if not (shape.multiple_of or shape.not_multiple_of):
        language |= _scientific(shape)
    return language


def texts_of(value: Fraction, shape: Number, draft: int) -> list[str]:
    """The usual ways to write the only number of a shape."""
    spend(12)
    plain, as_float = _decimal(value), repr(float(value))
    is_exact = Fraction(as_float) == value
    if plain in shape.rounded:  # Python would keep the plain digits exact, and find them unequal.
        if shape.integer and draft == 4:  # There, no other spelling is an integer.
            return []
        return [as_float if is_exact else f"{plain}.0"]
    is_same_parsed = value.denominator != 1 or float(value) == value
    return [plain, as_float] if is_exact and is_same_parsed and not shape.integer else [plain]


def _decimal(value: Fraction) -> str:
    """The exact digits of a fraction whose denominator has no prime factor but 2 and 5."""
    twos = (value.denominator & -value.denominator).bit_length() - 1
    places = max(twos, round(math.log(value.denominator >> twos, 5)))
    digits = str(abs(value.numerator) * 10**places // value.denominator).rjust(places + 1, "0")
    spend(2 + len(digits) // 16)
    whole, fraction = digits[: len(digits) - places], digits[len(digits) - places :]
    return "-" * (value < 0) + whole + "." * bool(places) + fraction


def _least(bound: Bound | None, with_point: bool) -> Fraction | None:
    """The least number to write, such that the bound holds however a reader parses the two."""
    if bound is None:
        return None
    value, nearest = bound.value, float(bound.value)
    is_large = abs(value) > _EXACT_INTEGERS
    if bound.exclusive or (is_large and with_point and nearest < value):
        nearest = math.nextafter(nearest, math.inf)
        if math.isinf(nearest):
            return Fraction(sys.float_info.max) * 2
        value = max(value, Fraction(repr(nearest)))
    if is_large and Fraction(repr(nearest)) == value:
        value = max(value, Fraction(nearest))
    return value if with_point else Fraction(math.ceil(value))


def _magnitudes(shape: Number, with_point: bool) -> Iterator[tuple[str, Fraction, Fraction | None]]:
    """Each sign that the shape's numbers can have, and the range of what follows the sign."""
    low, minus_high = _least(shape.low, with_point), _least(shape.high, with_point)
    zero = Fraction(0)
    if minus_high is None or minus_high <= 0:
        yield "", max(low or zero, zero), None if minus_high is None else -minus_high
    if low is None or low < 0:
        smallest = zero if with_point else Fraction(1)
        yield "-", max(minus_high or zero, smallest), None if low is None else -low


def _signed(sign: str, magnitudes: Language) -> Language:
    if not sign or not magnitudes:
        return magnitudes
    shifted = [[(chars, target + 1) for chars, target in moves] for moves in magnitudes.moves]
    return Language([[(_MINUS, 1)], *shifted], [False, *magnitudes.accepting])


def _plain(shape: Number, with_point: bool) -> Language:
    syntax = _pattern(r"(0|[1-9][0-9]*)\.[0-9]+" if with_point else "0|[1-9][0-9]*")
    language = NO_TEXT
    for sign, least, most in _magnitudes(shape, with_point):
        magnitudes = syntax & _compared(least, 1) if least else syntax
        if most is not None:
            magnitudes &= _compared(most, -1)
        language |= _signed(sign, magnitudes)
    return language


@functools.lru_cache(maxsize=256)
def _compared(bound: Fraction, side: int) -> Language:
    """The unsigned decimals that are at least `bound` (side 1), or at most `bound` (side -1)."""
    whole, _, fraction = _decimal(bound).partition(".")
    # Whether the point is past, the digits read since it or the start, and how they compare.
    State = tuple[bool, int, int]

    def order_of_whole(read: int, order: int) -> int:
        return order if read == len(whole) else 1 if read > len(whole) else -1

    def follow(state: State) -> Iterator[tuple[CharSet, State]]:
        in_fraction, read, order = state
        digits = fraction if in_fraction else whole
        wanted = int(digits[read]) if read < len(digits) else 0
        for digit, chars in _DIGITS:
            after = order or (digit > wanted) - (digit < wanted)
            if in_fraction:
                yield chars, (True, 0 if after else min(read + 1, len(fraction)), after)
            else:
                yield chars, (False, min(read + 1, len(whole) + 1), after)
        if not in_fraction:
            yield _POINT, (True, 0, order_of_whole(read, order))

    def accepts(state: State) -> bool:
        in_fraction, read, order = state
        if not in_fraction:
            read, order = 0, order_of_whole(read, order)
        return (order or -(read < len(fraction))) in (0, side)

    return languages.explore((False, 0, 0), follow, accepts)


@cached
def _multiples(step: Fraction) -> Language:
    """The signed decimals that are multiples of `step`, by the DFA of remainders."""
    whole, _, fraction = _decimal(step).partition(".")
    modulus = int((whole + fraction).rstrip("0"))
    zeros = 0 if fraction else len(whole) - len(whole.rstrip("0"))
    # The digits read after the point (-1 before it), their remainder, and how many zeros are held
    # back from it. A step that ends in zeros wants as many, so they never enlarge the modulus.
    State = tuple[int, int, int]

    def follow(state: State) -> Iterator[tuple[CharSet, State]]:
        places, remainder, held = state
        if places < 0:
            yield _MINUS, state
            yield _POINT, (0, remainder, held)
        if places == len(fraction):
            yield _DIGITS[0][1], state
            return
        for digit, chars in _DIGITS:
            after = places + (places >= 0)
            if digit or not zeros:
                yield chars, (after, (remainder * 10 ** (held + 1) + digit) % modulus, 0)
            elif held < zeros:
                yield chars, (after, remainder, held + 1)
            else:
                yield chars, (after, remainder * 10 % modulus, held)

    def accepts(state: State) -> bool:
        places, remainder, held = state
        return held == zeros and remainder * 10 ** (len(fraction) - max(places, 0)) % modulus == 0

    return languages.explore((-1, 0, zeros), follow, accepts)


def _scientific(shape: Number) -> Language:
    """Numbers such as 1.5e-07, for each exponent at which all of them are within the bounds."""
    language = NO_TEXT
    for sign, least, most in _magnitudes(shape, with_point=True):
        if most == 0:
            continue
        # The least power of ten that is not below `least`.
        first = -min(_exponent_of(1 / least), _MAX_EXPONENT) if least else -_MAX_EXPONENT
        last = _MAX_EXPONENT - 1 if most is None else _exponent_of(most) - 1
        language |= _signed(sign, _with_exponents(first, last))
    return language


def _exponent_of(value: Fraction) -> int:
    exponent = len(str(value.numerator)) - len(str(value.denominator))
    return exponent - (value < Fraction(10) ** exponent)


@functools.lru_cache(maxsize=64)
def _with_exponents(first: int, last: int) -> Language:
    spend(3 * max(last - first, 0))
    by_tens: dict[str, set[str]] = {}
    for exponent in range(first, last + 1):
        for text in (f"{exponent}", f"{exponent:+}", f"{exponent:+03}"):
            by_tens.setdefault(text[:-1].replace("+", r"\+"), set()).add(text[-1])
    exponents = "|".join(f"{tens}[{''.join(sorted(units))}]" for tens, units in by_tens.items())
    return regex.full_match(rf"[1-9](\.[0-9]+)?[eE]({exponents})") if exponents else NO_TEXT
