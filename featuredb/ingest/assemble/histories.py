"""A history, as a graph of loops: each version of a node's row is a timed edge from the node to itself. So a history
is appended, indexed, erased and searched as any graph is."""

from __future__ import annotations

from typing import Any

from ...errors import InvalidInputError
from ...storage.names import table_name
from ..formats.sheet import Sheet
from ..schema.nodes import propose_nodes
from ..schema.roles import Roles
from ..schema.spec import History
from .dataset import Dataset
from .parts import EdgePart, read_nodes

_LEAVES = {"x": "values", "categories": "categories", "time": "time"}  # from a table of nodes to a history


def _as_stored(sheet: Sheet, table: str, given: Any) -> Any:
    """The stored table's columns, in its order, unless the user has named others in their place."""
    if not sheet.work.append or table not in sheet.work.state.tables:
        return given
    stored = list(sheet.work.state.tables[table].meaning.headings)
    if given is not None and not set(sheet.find(given)).intersection(sheet.present(stored)):
        return given
    if given is not None and sorted(sheet.find(given)) != sorted(sheet.present(stored)):
        raise InvalidInputError(f"{sheet.origin}: {table} has the columns {', '.join(stored)}, and can get no others")
    return stored


def read_history(dataset: Dataset, spec: History) -> EdgePart:
    sheet = spec.source
    work = sheet.work
    node_type = spec.type or ""
    name = table_name(node_type, spec.name)
    work.claim(name)
    if name in work.db and not (name in work.state.graphs and work.state.graphs[name].meaning.history):
        raise InvalidInputError(f"the store has {name}, which is no history; give this one another name")
    features = _as_stored(sheet, f"{name}/values", spec.features)
    categorical = _as_stored(sheet, f"{name}/categories", spec.categorical)
    roles = Roles(spec._as_nodes(features=features, categorical=categorical, split={}, layout="dense"))
    propose_nodes(roles, ends=[], leaf="x", labels=set(), may_add_time=False)
    rows = read_nodes(dataset, roles, name)
    dataset.add_entry(roles, spec)
    if len(rows.values) == 1 or not rows.row_count:
        raise InvalidInputError(f"{sheet.origin} has no rows of numbers or categories for the history {spec.name!r}")
    assert rows.ids is not None
    return EdgePart(
        name,
        [rows.ids, rows.ids],
        {_LEAVES[leaf]: values for leaf, values in rows.values.items()},
        meanings={_LEAVES[leaf]: meaning for leaf, meaning in rows.meanings.items()},
        is_table=True,
        declared_types=(node_type, node_type),
        history=spec.name,
    )
