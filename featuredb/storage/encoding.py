"""Records as JSON, in a way that lets them grow.

A field that has a default is written only when it differs from it. Fields that a reader does not know are ignored.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from typing import Any, NamedTuple


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


class _JsonField(NamedTuple):
    name: str
    kind: Any
    default: Any


@functools.cache
def _members_of(kind: Any) -> list[_JsonField]:
    hints = typing.get_type_hints(kind)
    members = []
    for field in dataclasses.fields(kind):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        members.append(_JsonField(field.name, hints[field.name], default))
    return members


def encode(value: Any) -> Any:
    """In types that JSON takes."""
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {name: encode(item) for name, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    members = _members_of(type(value))  # type: ignore[arg-type]
    differing = (member.name for member in members if getattr(value, member.name) != member.default)
    return {name: encode(getattr(value, name)) for name in differing}


def decode(kind: Any, value: Any) -> Any:
    """Builds `kind` from parsed JSON, or raises ValueError."""
    if kind in (int, float, str, bool):
        if type(value) is not kind:
            raise ValueError(f"expected {kind.__name__}, found {value!r:.40}")
        if kind in (int, float) and not 0 <= value < (2**63 if kind is int else math.inf):
            raise ValueError(f"{value!r:.40} is out of range")
        return value
    if isinstance(kind, types.UnionType):
        return None if value is None else decode(kind.__args__[0], value)
    if typing.get_origin(kind) is tuple:
        require(isinstance(value, list), "expected a list")
        return tuple(decode(kind.__args__[0], item) for item in value)
    require(isinstance(value, dict), "expected an object")
    if typing.get_origin(kind) is dict:
        return {name: decode(kind.__args__[1], item) for name, item in value.items()}
    fields = {}
    for member in _members_of(kind):
        if member.name in value:
            fields[member.name] = decode(member.kind, value[member.name])
        else:
            require(member.default is not dataclasses.MISSING, f"{kind.__name__} lacks {member.name}")
    return kind(**fields)
