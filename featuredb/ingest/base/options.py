# ruff: noqa: RUF009
"""The keywords of `import_data`. Messages name them in backticks, as `dim=128`, which the command shows as flags."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from ..._arrays import dtype_named, whole_number
from ...codecs import CODECS
from ...errors import InvalidInputError
from .lazy import is_storable

EDGE_ROLES = ("src", "dst", "weight", "relation", "edge_features")
NODE_ROLES = ("id", "features", "categorical", "label", "train", "val", "test")
DANGLING = ("error", "skip")
_ROLES = (*EDGE_ROLES, *NODE_ROLES, "time", "split", "skip")


def saying(**columns: object) -> str:
    """The option that gives columns these roles."""
    return f"`columns={columns!r}`"


def _option(kind: Any, default: Any = None, serves: str = "", in_schema: bool = True) -> Any:
    """`kind` is a type, a tuple of choices, or the least whole number. An option that `serves` something is refused
    unless a reader uses it."""
    return field(default=default, metadata={"kind": kind, "serves": serves, "in_schema": in_schema})


@dataclass(kw_only=True)
class ImportOptions:
    replace: bool = _option(bool, False, in_schema=False)
    append: bool = _option(bool, False, in_schema=False)
    dry_run: bool = _option(bool, False, in_schema=False)
    progress: bool | None = _option(bool, in_schema=False)
    columns: Any = _option(Mapping, serves="tables whose columns no layout or schema fixes", in_schema=False)
    node_types: Any = _option(str | list | tuple, serves="tables whose types no name or schema fixes")
    attach: bool = _option(bool, False)
    name: str | None = _option(str)
    keys: Any = _option(Mapping)
    dtype: Any = _option(object, serves="features and other matrices of floats")
    codec: str | None = _option(tuple(CODECS), serves="the nodes' features")
    dim: int | None = _option(1, serves="features")
    undirected: bool | None = _option(bool, serves="graphs")
    split: Any = _option(object)
    seed: int | None = _option(0, serves="splits that are drawn at random")
    num_nodes: int | None = _option(0)
    features_format: str | None = _option(("dense", "coo"), serves="tables of features whose layout is open")
    edges_format: str | None = _option(("list", "matrix", "lines"), serves="edges whose layout is open")
    header: bool | None = _option(bool, serves="text files whose first line could be so read")
    comments: bool | None = _option(bool, serves="text files")
    null_words: bool | None = _option(bool, serves="tables of ids or labels")
    negative_labels: str | None = _option(
        ("unlabelled", "classes", "values", "unchanged"), serves="labels that are numbers"
    )
    allow_leaks: bool = _option(bool, False)  # a permission, which is honoured where it is not needed too
    change_past: bool = _option(bool, False, in_schema=False)  # another permission
    dangling: str | None = _option(DANGLING, serves="tables with links")
    id_column: bool | None = _option(bool, serves="tables of features or labels whose ids no column is named for")
    text_ids: bool = _option(bool, False, serves="tables of ids")
    one_based: bool = _option(bool, False, serves="a first import whose ids count rows")
    encoding: str | None = _option(str, serves="text files")
    date_format: str | None = _option(str, serves="columns of dates")

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            if getattr(self, name) is not None:
                _check(name, getattr(self, name), option.metadata["kind"])
        self.columns = dict(self.columns or {})
        self.keys = dict(self.keys or {})
        unknown = sorted(map(str, self.columns.keys() - set(_ROLES)))
        if unknown:
            raise InvalidInputError(f"a column's role is one of {', '.join(_ROLES)}, not {unknown[0]}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise InvalidInputError(f"{self.encoding!r} is no encoding; try utf-8, cp1252 or cp1251") from None
        if self.append and (self.replace or self.attach or self.split is not None or self.num_nodes is not None):
            raise InvalidInputError("`append=True` does not go with `replace=`, `attach=`, `split=` or `num_nodes=`")
        if self.codec and self.attach:
            raise InvalidInputError("`attach=True` uses a file as it is, so it does not go with `codec=`")
        if self.dtype is not None:
            self.dtype = _dtype(self.dtype)
        if self.node_types is not None:
            self.node_types = _node_types(self.node_types)
        if self.split is not None and not (isinstance(self.split, str) and self.split[:1].isalpha()):
            self.split = _fractions(self.split)


OPTIONS = {option.name: option for option in fields(ImportOptions)}


def _check(name: str, value: Any, kind: Any) -> None:
    if isinstance(kind, int):
        whole_number(value, f"`{name}=`", kind)
    elif isinstance(kind, tuple):
        if value not in kind:
            raise InvalidInputError(f"`{name}=` is {' or '.join(map(repr, kind))}, not {value!r}")
    elif not isinstance(value, int | np.bool_ if kind is bool else kind):
        raise InvalidInputError(f"`{name}=` cannot be {value!r}")


def _dtype(given: Any) -> np.dtype:
    try:
        dtype = dtype_named(given) if isinstance(given, str) else np.dtype(given)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if not is_storable(dtype) or not dtype.isnative:
        raise InvalidInputError(f"{given!r} is not a table's dtype; use float32, float16, bfloat16, int8 or the like")
    return dtype


def _fractions(split: Any) -> list[float]:
    try:
        fractions = [float(part) for part in (split.split(",") if isinstance(split, str) else split)]
    except (TypeError, ValueError):
        fractions = []
    if len(fractions) != 3 or not (all(part >= 0 for part in fractions) and 0 < sum(fractions) <= 1 + 1e-9):
        raise InvalidInputError(f"the split {split!r} is not three fractions that sum to at most 1, like 0.6,0.2,0.2")
    return fractions


def _node_types(given: Any) -> tuple[str, ...]:
    """Empty for the untyped graph."""
    types = given.split(",") if isinstance(given, str) else list(given)
    if len(types) > 3 or not all(isinstance(name, str) and name.strip() and "/" not in name for name in types):
        raise InvalidInputError(f"`node_types=` is user, or user,item, or user,buys,item, or none; not {given!r}")
    return () if types == ["none"] else tuple(name.strip() for name in types)
