"""Gets the schema of a Python type from pydantic."""

import dataclasses
import typing
from typing import Any


def has_schema(source: object) -> bool:
    """Whether it is a pydantic model, a `TypeAdapter`, or a type such as `list[Model]`."""
    is_pydantics = hasattr(source, "model_json_schema") or _is_adapter(source)
    return is_pydantics or isinstance(source, type) or typing.get_origin(source) is not None


def has_fields(source: object) -> bool:
    """Whether it is a class of objects with named fields."""
    return isinstance(source, type) and (
        hasattr(source, "model_json_schema") or dataclasses.is_dataclass(source)
    )


def schema_of(source: Any) -> dict[str, Any]:
    if hasattr(source, "model_json_schema"):
        return source.model_json_schema()
    if _is_adapter(source):
        return source.json_schema()
    try:
        import pydantic
    except ImportError as error:
        error.add_note(f"The schema of {source} needs pydantic: pip install 'jaxkern[pydantic]'")
        raise
    return pydantic.TypeAdapter(source).json_schema()


def _is_adapter(source: object) -> bool:
    return hasattr(source, "json_schema") and hasattr(source, "validate_json")
