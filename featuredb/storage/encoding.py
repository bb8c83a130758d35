"""Records as JSON, in a way that lets them grow.

A field that format 1 lacks is declared with `needing(feature)`. It is written only when it differs from its default,
and the store then requires that feature. Fields that a reader does not know are ignored.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from typing import Any


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def needing(feature: str, default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"feature": feature})


def ignorable(default: Any) -> Any:
    """As `needing`, for a field that a reader may safely not know."""
    return needing("", default)


@functools.cache
def _fields_of(kind: Any) -> list[tuple[str, Any, str | None, Any]]:
    hints = typing.get_type_hints(kind)
    return [(f.name, hints[f.name], f.metadata.get("feature"), f.default) for f in dataclasses.fields(kind)]


def encode(value: Any, features: set[str]) -> Any:
    """In types that JSON takes. `features` gains those that a reader must know."""
    if isinstance(value, tuple):
        return [encode(item, features) for item in value]
    if isinstance(value, dict):
        return {name: encode(item, features) for name, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    encoded = {}
    for name, _, feature, default in _fields_of(type(value)):  # type: ignore[arg-type]
        if feature is not None:
            if getattr(value, name) == default:
                continue
            features.update([feature] if feature else ())
        encoded[name] = encode(getattr(value, name), features)
    return encoded


def decode(kind: Any, value: Any, features: set[str]) -> Any:
    """Builds `kind` from parsed JSON, or raises ValueError. `features` gains those that it uses."""
    if kind in (int, float, str, bool):
        if type(value) is not kind:
            raise ValueError(f"expected {kind.__name__}, found {value!r:.40}")
        if kind in (int, float) and not 0 <= value < (2**63 if kind is int else math.inf):
            raise ValueError(f"{value!r:.40} is out of range")
        return value
    if isinstance(kind, types.UnionType):
        return None if value is None else decode(kind.__args__[0], value, features)
    if typing.get_origin(kind) is tuple:
        require(isinstance(value, list), "expected a list")
        return tuple(decode(kind.__args__[0], item, features) for item in value)
    require(isinstance(value, dict), "expected an object")
    if typing.get_origin(kind) is dict:
        return {name: decode(kind.__args__[1], item, features) for name, item in value.items()}
    fields = {}
    for name, hint, feature, _ in _fields_of(kind):
        if name in value:
            fields[name] = decode(hint, value[name], features)
            features.update([feature] if feature else ())
        else:
            require(feature is not None, f"{kind.__name__} lacks {name}")
    return kind(**fields)
