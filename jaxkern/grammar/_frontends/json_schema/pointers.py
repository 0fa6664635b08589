"""JSON pointers as error messages show them.

Long ones are abbreviated, or each of many subschemas would hold its own copy of a long key above
them. So a pointer is only for display, and never identifies a place.
"""

_MAX_KEY = 200
_MAX_POINTER = 1000


def join(pointer: str, *keys: object) -> str:
    for key in keys:
        step = _abbreviated(str(key), _MAX_KEY).replace("~", "~0").replace("/", "~1")
        pointer = _abbreviated(f"{pointer}/{step}", _MAX_POINTER)
    return pointer


def _abbreviated(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 4]}...{text[-limit // 2 :]}"
