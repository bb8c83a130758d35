"""Joins edges, features, labels and splits that came apart into one graph with one numbering of its nodes."""

from __future__ import annotations

import numpy as np

from ...errors import InvalidInputError
from ...storage.names import CLASS_NAMES, IDS, SPLITS
from ..base.lazy import FLOAT32, LazyArray, converted, integers, paired
from ..base.regroup import arranged
from ..base.work import Work
from ..formats.sheet import Sheet
from ..formats.sparse import Sparse
from . import columns, labels
from .columns import NodeRows
from .dataset import Dataset, EdgeList, edge_pairs
from .numbering import Numbering, distinct, is_renumbered, stored_numbering

Item = LazyArray | Sparse | Sheet


def as_rows(work: Work, item: Item) -> LazyArray:
    if isinstance(item, Sheet):
        return item.numbers()
    return item.dense(work) if isinstance(item, Sparse) else item


def as_edges(work: Work, item: Item) -> EdgeList:
    if isinstance(item, Sheet):
        return columns.read_edges(item)
    if isinstance(item, Sparse):
        is_weighted = not item.values.all(lambda chunk: chunk == 1)
        return EdgeList(item.pairs, features={"weight": item.values} if is_weighted else {})
    if item.shape == (2, 2) and item.attachment:
        work.note(f"{item.origin} is 2 by 2: read its first row as the sources")
    return EdgeList(_as_ids(edge_pairs(item)))


def _as_ids(rows: LazyArray) -> LazyArray:
    if rows.dtype.kind == "U":
        dtype = np.dtype(f"S{max(np.char.encode(chunk, 'utf-8').itemsize for chunk in rows.chunks())}")
        return rows.map(lambda _, chunk: np.char.encode(chunk, "utf-8").astype(dtype), dtype)
    return rows if rows.dtype.kind == "S" else integers(rows)


def _features(work: Work, item: Item, edges: LazyArray | None) -> NodeRows:
    return columns.read_features(item, edges) if isinstance(item, Sheet) else NodeRows(as_rows(work, item))


def _labels(
    work: Work, dataset: Dataset, item: Item | None, features: NodeRows | None, edges: LazyArray | None
) -> NodeRows | None:
    if isinstance(item, Sheet):
        found = columns.read_labels(item, edges)
    elif item is not None:
        found = NodeRows(as_rows(work, item))
        if found.values.dtype.kind not in "SU":
            return found
        found.values = _as_ids(found.values)
    elif features is not None and features.labels is not None:
        found = NodeRows(features.labels, features.ids)
    else:
        return None
    found.values, class_names = labels.from_columns(work, found.values)
    if class_names is not None:
        dataset.tables[CLASS_NAMES] = class_names
    return found


def _numbering(
    work: Work, count: int | None, items: dict[str, Item], edges: LazyArray | None, nodes: list[NodeRows]
) -> Numbering | None:
    """The first thing that says which nodes exist decides. None leaves it to the largest id of an edge array."""
    if count is not None:
        return Numbering(count, "that were declared")
    has_features = "x" in items
    if has_features and nodes[0].columns is None:
        basis = f"in {nodes[0].values.origin}"
        return Numbering(len(nodes[0].values), basis) if nodes[0].ids is None else distinct([nodes[0].ids], basis)
    if isinstance(adjacency := items.get("edge_index"), Sparse):
        return Numbering(max(adjacency.shape), f"of {adjacency.pairs.origin}")
    if nodes and nodes[-1].ids is None and not has_features:
        return Numbering(len(nodes[-1].values), f"in {nodes[-1].values.origin}")
    ids = [part.ids for part in nodes if part.ids is not None]
    if edges is not None and (ids or edges.dtype.kind == "S" or isinstance(items["edge_index"], Sheet)):
        ids.append(edges)
    return distinct(ids, "of the graph") if ids else None


def _in_order(work: Work, part: NodeRows, numbering: Numbering | None, may_lack: bool) -> LazyArray:
    values = part.values
    if numbering is None or part.ids is None:
        if numbering is not None and is_renumbered(numbering):
            raise InvalidInputError(
                f"{values.origin} has no id column, so its rows cannot be matched to the nodes {numbering.basis}, "
                "whose ids are not 0, 1, 2 and so on"
            )
        return values
    positions = numbering.rows(part.ids)
    if part.columns is not None:
        shape = numbering.count, work.dim or part.columns.max() + 1
        return Sparse(shape, paired(positions, part.columns), values).dense(work)
    if not may_lack:
        return arranged(work, values, positions, numbering.count)
    values, missing = labels.with_missing(values)
    return arranged(work, values, positions, numbering.count, missing)


def assemble(work: Work, dataset: Dataset, items: dict[str, Item]) -> None:
    """Add the items x, y, edge_index and the splits to `dataset`."""
    names = {role: "graph" if role == "edge_index" else role for role in items}
    if work.name is not None:
        if len(items) != 1:
            raise InvalidInputError("--name serves a source with one array; for others use --key NAME=KEY")
        names = dict.fromkeys(items, work.name)
    work.claim(*names.values())

    edges = as_edges(work, items["edge_index"]) if "edge_index" in items else None
    pairs = edges.pairs if edges else None
    features = _features(work, items["x"], pairs) if "x" in items else None
    targets = _labels(work, dataset, items.get("y"), features, pairs)
    if work.name is not None and features is not None and features.ids is None:
        dataset.tables[work.name] = features.values  # any array may be stored under a name of its own
        return

    numbering = stored_numbering(work, set(names.values()))
    if numbering is None:
        declared = dataset.counts.get("") if work.num_nodes is None else work.num_nodes
        numbering = _numbering(work, declared, items, pairs, [part for part in (features, targets) if part])
    if numbering is not None:
        dataset.counts[""] = numbering.count
        if (original_ids := numbering.table()) is not None:
            dataset.tables[IDS] = original_ids
            work.note(f"numbered the nodes 0 to {numbering.count - 1} in the order of their ids, which {IDS} keeps")

    def rows_of(ids: LazyArray) -> LazyArray:
        return ids if numbering is None else numbering.rows(ids)

    if edges is not None:
        edges.pairs = rows_of(edges.pairs)
        dataset.graphs[names["edge_index"]] = edges
    if features is not None:
        dataset.tables[names["x"]] = _in_order(work, features, numbering, may_lack=False)
    if targets is not None:
        dataset.tables[names.get("y", "y")] = _in_order(work, targets, numbering, may_lack=True)
    for role in SPLITS:
        if isinstance(split := items.get(role), Sheet):
            dataset.tables[names[role]] = rows_of(columns.read_ids(split))
        elif split is not None:
            dataset.tables[names[role]] = rows_of(_as_ids(as_rows(work, split).flat()))


def edge_values(work: Work, item: Item) -> LazyArray:
    return converted(item.numbers(), FLOAT32).flat() if isinstance(item, Sheet) else as_rows(work, item)
