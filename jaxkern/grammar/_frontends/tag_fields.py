"""Reads the fields of one object in a structural tag, and names the place of any that is wrong."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from jaxkern.grammar._frontends.json_schema import pointers
from jaxkern.grammar._limits import GrammarError, UnenforceableError, shown

_NEEDED: Any = object()
_KINDS = {
    str: "a string",
    bool: "a boolean",
    int: "an integer",
    list: "a list",
    Mapping: "an object",
}
_LISTS = (list, tuple)


class Fields:
    """A field that is null counts as absent, since pydantic writes its defaults so."""

    def __init__(self, value: Any, pointer: str) -> None:
        if not isinstance(value, Mapping):
            raise GrammarError(f"{pointer}: must be an object, got {shown(value)}")
        self._value, self._pointer = value, pointer
        self._unread = {key for key, field in value.items() if field is not None}

    def at(self, key: object) -> str:
        return pointers.join(self._pointer, key)

    def refuse(self, key: str, reason: str) -> NoReturn:
        given = shown(self._value[key])
        raise UnenforceableError(f"{self.at(key)}: {given} cannot be enforced: {reason}")

    def check_all_read(self) -> None:
        """A field that is not known might be a constraint, so it is never ignored."""
        if self._unread:
            raise GrammarError(f"{self.at(min(self._unread, key=str))}: this field is not known")

    def get(self, key: str, kind: type | tuple[type, ...], default: Any = _NEEDED) -> Any:
        self._unread.discard(key)
        value = self._value.get(key)
        if value is None and default is not _NEEDED:
            return default
        kinds = kind if isinstance(kind, tuple) else (kind,)
        if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
            self._reject(key, " or ".join(_KINDS[each] for each in kinds if each in _KINDS))
        if isinstance(value, str) and any("\ud800" <= c <= "\udfff" for c in set(value)):
            self._reject(key, "a string with no lone surrogate")
        return value

    def _reject(self, key: str, wanted: str) -> NoReturn:
        raise GrammarError(f"{self.at(key)}: must be {wanted}, got {shown(self._value.get(key))}")

    def one_of(self, key: str, values: list[str]) -> str:
        """The first of `values` is the default."""
        value = self.get(key, str, values[0])
        if value not in values:
            self._reject(key, " or ".join(map(repr, values)))
        return value

    def count(self, key: str) -> int | None:
        value = self.get(key, int, None)
        if value is not None and value < 0:
            self._reject(key, "0 or more")
        return value

    def bounds(self) -> tuple[int, int | None]:
        least, most = self.get("min", int), self.get("max", int)
        if least < 0:
            self._reject("min", "0 or more")
        if most < least and most != -1:
            self._reject("max", f"-1, or {least} or more")
        return least, None if most == -1 else most

    def text(self, key: str) -> str:
        return self.get(key, str) or self._reject(key, "a string that is not empty")

    def token(self, key: str) -> str | int:
        value = self.get(key, (str, int))
        if isinstance(value, int) and not 0 <= value < 1 << 31:
            self._reject(key, "a token id, from 0 to 2**31 - 1")
        return value if isinstance(value, int) else self.text(key)

    def schema(self, key: str) -> Any:
        return self.get(key, (Mapping, bool, str))

    def child(self, key: str) -> Fields:
        return Fields(self.get(key, Mapping), self.at(key))

    def _items(self, key: str, needed: bool = True) -> list[tuple[Fields, str]]:
        """A list is read as an object, whose keys are its indices."""
        listed = self.get(key, _LISTS, _NEEDED if needed else ())
        items = Fields({str(index): item for index, item in enumerate(listed)}, self.at(key))
        return [(items, index) for index in items._value]

    def children(self, key: str) -> list[Fields]:
        return [items.child(index) for items, index in self._items(key)]

    def strings(self, key: str) -> list[str]:
        return [items.get(index, str) for items, index in self._items(key)]

    def texts(self, key: str, *, needed: bool = False) -> tuple[str, ...]:
        return tuple(items.text(index) for items, index in self._items(key, needed))

    def tokens(self, key: str, *, needed: bool = True) -> tuple[str | int, ...]:
        return tuple(items.token(index) for items, index in self._items(key, needed))

    def pairs(self, key: str) -> list[Fields]:
        """Each has the keys "0" and "1"."""
        pairs = []
        for items, index in self._items(key):
            pair = items._items(index)
            pairs.append(pair[0][0] if len(pair) == 2 else items._reject(index, "a pair"))
        return pairs
