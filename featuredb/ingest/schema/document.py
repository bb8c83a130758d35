"""A schema as YAML: what `--dry-run` prints and `--schema` reads."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from ..._urls import is_url, redacted
from ...errors import InvalidInputError
from ..base import limits
from ..base.faults import blaming
from ..base.options import OPTIONS
from ..sources.files import existing_file
from .spec import Edges, History, Nodes, Task

_KINDS: dict[str, Any] = {"nodes": Nodes, "edges": Edges, "histories": History, "tasks": Task}


@dataclass
class Document:
    source: Any = None
    """A path, a dataset's name or a dict of paths, where the entries alone do not cover it."""
    options: dict[str, Any] = field(default_factory=dict)
    entries: list[Any] = field(default_factory=list)


def _written(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _written(item) for key, item in value.items()}
    if isinstance(value, str | int | float):
        return value
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return list(map(_written, value)) if hasattr(value, "__iter__") else str(value)


def _given_fields(entry: Any, kind: Any) -> dict[str, Any]:
    return {key.name: getattr(entry, key.name) for key in fields(kind) if getattr(entry, key.name) is not key.default}


def dump(document: Document) -> str:
    tree = {"source": document.source, "options": document.options}
    for key, kind in _KINDS.items():
        tree[key] = [_given_fields(entry, kind) for entry in document.entries if isinstance(entry, kind)]
    tree = _written({key: value for key, value in tree.items() if value})
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, width=120)


def _beside(path: Path, source: Any) -> Any:
    """A relative path starts from the schema's own folder."""
    if isinstance(source, Mapping):
        return {key: _beside(path, value) for key, value in source.items()}
    if isinstance(source, str) and not is_url(source) and (path.parent / source).exists():
        return str((path.parent / source).absolute())
    return source


def load(given: str | os.PathLike[str]) -> Document:
    path = existing_file(given)
    if path.stat().st_size > limits.YAML_BYTES:
        raise InvalidInputError(f"{path} is over the limit of {limits.YAML_BYTES:,} bytes for a schema")
    known_options = {name for name, option in OPTIONS.items() if option.metadata["in_schema"]}
    with blaming(f"{path} is not YAML", (yaml.YAMLError, RecursionError)), path.open("rb") as file:
        tree = yaml.safe_load(file)  # of a stream, an error quotes no line, which may hold a URL's secret

    def checked(mapping: Any, known: set[str], what: str) -> dict[str, Any]:
        if not isinstance(mapping, dict) or not mapping.keys() <= known:
            shown = repr(redacted(mapping))[:40] if isinstance(mapping, str) else f"a {type(mapping).__name__}"
            odd = sorted(map(str, mapping.keys() - known)) if isinstance(mapping, dict) else [shown]
            raise InvalidInputError(f"{path}: {what} may have {', '.join(sorted(known))}, but not {', '.join(odd)}")
        return mapping

    checked(tree, {"source", "options", *_KINDS}, "a schema")
    document = Document(_beside(path, tree.get("source")), checked(tree.get("options") or {}, known_options, "options"))
    for key, kind in _KINDS.items():
        entries = tree.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            checked(entry, {known.name for known in fields(kind)}, f"an entry of {key}")
            for known in fields(kind):
                if known.default is MISSING and known.name not in {"source", *entry}:
                    raise InvalidInputError(f"{path}: an entry of {key} needs {known.name}")
            document.entries.append(kind(**{**entry, "source": _beside(path, entry.get("source"))}))
    return document
