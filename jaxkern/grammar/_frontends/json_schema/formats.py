"""The formats of JSON Schema and of pydantic, each between two regular languages."""

import functools
from collections.abc import Iterable, Iterator

from jaxkern.grammar._frontends import regex
from jaxkern.grammar._frontends.json_schema.shapes import String

_HEX = "[0-9A-Fa-f]"
_MONTH_AND_DAY = (
    "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
)
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "(000[1-9]|00[1-9][0-9]|0[1-9][0-9]{2}|[1-9][0-9]{3})"
_DATE = f"({_YEAR}-({_MONTH_AND_DAY})|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_PERIOD_TIME = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_PERIOD_DATE = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_DURATION = f"P({_PERIOD_DATE}({_PERIOD_TIME})?|{_PERIOD_TIME}|[0-9]+W)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LAST_TWO = f"({_GROUP}:{_GROUP}|{_IPV4})"
_AFTER_GAP = [*(f"({_GROUP}:){{{n}}}{_LAST_TWO}" for n in range(5, -1, -1)), _GROUP, ""]
_IPV6 = "|".join(
    [
        f"({_GROUP}:){{6}}{_LAST_TWO}",
        f"::{_AFTER_GAP[0]}",
        *(f"(({_GROUP}:){{0,{n}}}{_GROUP})?::{rest}" for n, rest in enumerate(_AFTER_GAP[1:])),
    ]
)

# Hyphens in both the third and the fourth place mark Punycode, which is not regular.
_END, _INNER = "[A-Za-z0-9]", "[A-Za-z0-9-]"
_LABEL = f"{_END}({_INNER}{{0,2}}{_END}|{_INNER}({_END}{_INNER}|-{_END}){_INNER}{{0,58}}{_END})?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@{_HOSTNAME}"


def _uri_character(more: str) -> str:
    return f"([A-Za-z0-9._~!$&'()*+,;={more}-]|%{_HEX}{_HEX})"


_SEGMENTS = f"(/{_uri_character(':@')}*)*"
_HOST = rf"(\[({_IPV6})\]|{_uri_character('')}*)"
_AUTHORITY = f"//({_uri_character(':')}*@)?{_HOST}(:[0-9]*)?{_SEGMENTS}"
_ROOTLESS = f"{_uri_character(':@')}+{_SEGMENTS}"
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_QUERY = rf"(\?{_uri_character(':@/?')}*)?(#{_uri_character(':@/?')}*)?"
_URI = f"{_SCHEME}({_AUTHORITY}|/({_ROOTLESS})?|{_ROOTLESS})?{_QUERY}"
_URI_REFERENCE = (
    f"(({_SCHEME})?({_AUTHORITY}|/({_ROOTLESS})?)?|{_SCHEME}{_ROOTLESS}"
    f"|{_uri_character('@')}+{_SEGMENTS}){_QUERY}"
)
_VARIABLE = r"[A-Za-z0-9_]+(\.[A-Za-z0-9_]+)*(:[1-9][0-9]{0,2}|\*)?"
_TEMPLATE = rf"([!#$&(-;=?-\[\]_a-z~]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
_POINTER = "(/([^~/]|~[01])*)*"


def _either(patterns: Iterable[object]) -> str:
    return f"({'|'.join(map(str, patterns))})"


def _ipv4_networks() -> Iterator[str]:
    """The bits past a network's prefix must be zero."""
    yield r"0\.0\.0\.0/0"
    for prefix in range(1, 33):
        before, spare_bits = (prefix - 1) // 8, -prefix % 8
        last = _either(range(0, 256, 1 << spare_bits)) if spare_bits else _OCTET
        yield rf"({_OCTET}\.){{{before}}}{last}(\.0){{{3 - before}}}/{prefix}"


def _ipv6_networks() -> Iterator[str]:
    """Those written with no gap or with it at the end, and any single address."""
    yield f"::/{_IPV6_PREFIX}|({_IPV6})/128"
    for groups in range(1, 9):
        rest = f"(::|(:0){{{8 - groups}}})" if groups < 8 else ""
        lasts = []
        for spare_bits in range(16):
            zeros, bits = divmod(spare_bits, 4)
            digits = "0123456789abcdef"[:: 1 << bits]
            last = f"({_HEX}{{0,{3 - zeros}}}[{digits}{digits.upper()}]0{{{zeros}}}|0)"
            least = 16 * groups - spare_bits
            prefixes = [least] if spare_bits else range(least, 129)
            lasts.append(f"{last}{rest}/{_either(prefixes)}")
        yield f"({_GROUP}:){{{groups - 1}}}{_either(lasts)}"


def _base64(last_digits: str) -> str:
    digit = f"[A-Za-z0-9{last_digits}]"
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


_IPV6_PREFIX = "(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_IP_KINDS = {
    "interface": (f"{_IPV4}(/(3[0-2]|[12]?[0-9]))?", f"({_IPV6})(/{_IPV6_PREFIX})?"),
    "network": (_either(_ipv4_networks()), _either(_ipv6_networks())),
}
_PYDANTIC_PATTERNS = {
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ABab]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in (1, 3, 4, 5, 6, 7, 8)
    },
    **{f"ipv4{kind}": ipv4 for kind, (ipv4, _) in _IP_KINDS.items()},
    **{f"ipv6{kind}": ipv6 for kind, (_, ipv6) in _IP_KINDS.items()},
    **{f"ipvany{kind}": _either(both) for kind, both in _IP_KINDS.items()},
    "ipvanyaddress": _either([_IPV4, _IPV6]),
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": r"-?[0-9]+(\.[0-9]+|/[1-9][0-9]*)?",
}

# What is written, all of which is valid; then a pattern that no valid text is outside.
_PATTERNS = {
    "date": (_DATE, r"\d+-\d+-\d+\n?"),
    "time": (_TIME, r"\d+:.*"),
    "date-time": (f"{_DATE}[Tt]{_TIME}", r"\d+-\d+-\d+\D.+"),
    "duration": (_DURATION, "[+-]?[Pp].*"),
    "uuid": (f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", ".{32}.*"),
    "email": (_EMAIL, ".*@.*"),
    "idn-email": (_EMAIL, ".*@.*"),
    "hostname": (_HOSTNAME, "[^ /:@]+"),
    "idn-hostname": (_HOSTNAME, "[^ /:@]+"),
    "ipv4": (_IPV4, r"\d+(\.\d+){3}"),
    "ipv6": (_IPV6, "[0-9A-Fa-f]*:[0-9A-Fa-f]*:.*"),
    "uri": (_URI, f"{_SCHEME}[^ ]*"),
    "iri": (_URI, f"{_SCHEME}[^ ]*"),
    "uri-reference": (_URI_REFERENCE, "[^ ]*"),
    "iri-reference": (_URI_REFERENCE, "[^ ]*"),
    "uri-template": (_TEMPLATE, ".*"),
    "json-pointer": (_POINTER, _POINTER),
    "relative-json-pointer": (f"(0|[1-9][0-9]*)(#|{_POINTER})", r"\d.*"),
    # To other validators these are annotations, under which any text is valid.
    **{name: (pattern, ".*") for name, pattern in _PYDANTIC_PATTERNS.items()},
}
_MAX_HOSTNAME = 253

UNENFORCEABLE = frozenset(["regex"])


def shape_of(name: str) -> String | None:
    """None for an unknown format, which is an annotation."""
    if name not in _PATTERNS:
        return None
    return _compiled(*_PATTERNS[name], _MAX_HOSTNAME if name.endswith("hostname") else None)


@functools.cache
def _compiled(sure: str, possible: str, longest: int | None) -> String:
    return String(regex.full_match(sure), regex.full_match(f"(?sa){possible}"), longest=longest)
