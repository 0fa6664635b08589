"""Ties pickles, and the pytree data in exports, to the version of jaxkern that wrote them.

Both hold private classes and array layouts, which any release may change. So another version
refuses them, and says why, before it reads any of that.
"""

import sys
from typing import Any, TypeVar

from jaxkern._version import __version__

_Class = TypeVar("_Class", bound=type)

_UNVERSIONED = "0.2.0 or earlier"


def versioned_pickles(cls: _Class) -> _Class:
    """Makes the pickles of a public class, which may be a named tuple, record the version."""
    cls.__module__ = "jaxkern"  # Pickles then name the class by a path that will not move.
    cls.__reduce__ = _reduce  # type: ignore[method-assign, assignment]
    cls.__setstate__ = _set_state  # type: ignore[attr-defined]
    return cls


def add_version(data: bytes) -> bytes:
    """`data` behind the version, for an export to store."""
    return __version__.encode() + b"\n" + data


def strip_version(name: str, stored: bytes) -> bytes:
    """The data that `add_version` was given, if this version wrote it."""
    version, _, data = stored.partition(b"\n")
    _check(f"The {name} in this export", version.decode(errors="replace"))
    return data


def _check(what: str, version: str) -> None:
    if version != __version__:
        raise ValueError(_mismatch(what, version))


def _mismatch(what: str, version: str) -> str:
    return (
        f"{what} was written by jaxkern version {version}, and version {__version__} cannot read "
        "it. Make it again with this version, or install the version that wrote it"
    )


def _reduce(self: Any) -> tuple[Any, ...]:
    if isinstance(self, tuple):
        return new, (__version__, type(self), *self)
    # Pickle calls `new` before it reads the attributes. The tuple tells them from unversioned ones.
    return new, (__version__, type(self)), (vars(self),)


def new(version: str, cls: Any, *fields: Any) -> Any:
    """Every pickle calls this by name, so later versions must keep its module and signature."""
    _check(f"This pickle of a {cls.__name__}", version)
    return cls.__new__(cls, *fields)


def _set_state(self: Any, state: Any) -> None:
    if not isinstance(state, tuple):
        raise ValueError(_mismatch(f"This pickle of a {type(self).__name__}", _UNVERSIONED))
    vars(self).update(*state)


class _RemovedModules:
    """Says why an unversioned pickle fails to import a private module that has since moved.

    Pickle imports those before it calls any method of ours. This finder comes last, so Python asks
    it only about modules that it could not find.
    """

    _NAMES = frozenset(
        {
            "jaxkern._compare",
            "jaxkern._compare.api",
            "jaxkern.grammar._automaton",
            "jaxkern.grammar._distances",
            "jaxkern.grammar._network",
        }
    )

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._NAMES:
            message = _mismatch(f"No module named {name!r}. A pickle that names it", _UNVERSIONED)
            raise ModuleNotFoundError(message, name=name)


sys.meta_path.append(_RemovedModules())
