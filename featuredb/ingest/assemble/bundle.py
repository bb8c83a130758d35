"""Named arrays, from one file or a folder of them, sorted into the store's tables and graphs by their names."""

from __future__ import annotations

import re
from collections import defaultdict

from ...errors import InvalidInputError
from ...storage.names import ALL_MASKS, ERASED, SPLITS, table_name
from ..base import limits
from ..base.lazy import LazyArray, integers, is_table, paired
from ..base.words import role_of
from ..base.work import Work
from ..formats.detect import Item
from ..formats.picking import narrowed
from ..formats.sheet import Sheet
from ..formats.sparse import Sparse
from . import labels
from .dataset import Dataset, EdgeList, edge_index, private_ends
from .tables import ONE_ARRAY, ROLES, add_by_role, add_named_graph, as_rows

_SUPERVISION = re.compile(r"((pos|neg)_)?edge_label(_\w+)?")


def _with_keys(work: Work, origin: str, items: dict[str, Item]) -> dict[str, Item]:
    """Apply `keys=`."""
    for key in work.keys.values():
        if key not in items:
            names = ", ".join(sorted(items)[: limits.LISTED_ARRAYS])
            raise InvalidInputError(f"{origin} has no array {key!r}; it has {names}")
    chosen = {"edge_index" if name == "graph" else name: items[key] for name, key in work.keys.items()}
    for name in sorted(chosen.keys() & items.keys() - set(work.keys.values())):
        work.note(f"{origin}: skipped {name}, whose name `keys=` gave to another array")
    return {**{key: item for key, item in items.items() if key not in work.keys.values()}, **chosen}


def _by_role(work: Work, origin: str, items: dict[str, Item]) -> dict[str, Item]:
    """Rename `feats` to `x` and so on. An array that has the store's own name wins, and its rivals keep theirs."""
    items = dict(items)
    if "edge_index" not in items:
        for source, target in [("src", "dst"), ("source", "target"), ("sources", "targets"), ("row", "col")]:
            if source in items and target in items:
                ends = [as_rows(work, items.pop(key)).flat() for key in (source, target)]
                items["edge_index"] = edge_index(paired(*ends))
                break
    transposed = items.get("adj_t")
    if isinstance(transposed, Sparse) and "edge_index" not in items:
        items["edge_index"] = transposed.transposed()
        del items["adj_t"]

    for role in dict.fromkeys(map(role_of, items)):
        if role is not None and role not in SPLITS:
            items[role] = items.pop(_chosen(origin, role, [key for key in items if role_of(key) == role]))
    return items


def _chosen(origin: str, role: str, keys: list[str]) -> str:
    if role not in keys and len(keys) > 1:
        raise InvalidInputError(
            f"{origin}: {' and '.join(keys)} could each be {role}; choose with `keys={ {role: 'KEY'} }`"
        )
    return role if role in keys else keys[0]


def _take_splits(work: Work, dataset: Dataset, origin: str, node_type: str, items: dict[str, Item]) -> None:
    """Lists of nodes get the store's names, and masks go to the dataset."""
    for role in SPLITS:
        keys = [key for key in items if role_of(key) == role]
        if not keys:
            continue
        key = _chosen(origin, role, [key for key in keys if not key.endswith("masks")] or keys)
        item = items.pop(key)
        if "mask" in key.lower() or (isinstance(item, LazyArray) and item.dtype == bool):
            mask = as_rows(work, item)
            dataset.masks[work.name or table_name(node_type, role)] = mask
            if key in ALL_MASKS:
                dataset.tables[table_name(node_type, key)] = mask
        else:
            items[role] = item


def _counts(work: Work, item: Item) -> list[int]:
    rows = integers(as_rows(work, item))
    if rows.shape not in ((1,), (2,)) or not rows.all(lambda chunk: chunk >= 0):
        raise InvalidInputError(f"{rows.origin} is not a count of nodes")
    return rows.load().tolist()


def _keep(work: Work, tables: dict[str, LazyArray], name: str, rows: LazyArray) -> None:
    if is_table(rows):
        tables[name] = rows
    elif name.rpartition("/")[2] in ("x", "y"):
        raise InvalidInputError(f"{rows.origin} holds {rows.dtype} of shape {rows.shape}, which a table cannot")
    else:
        work.note(f"skipped {rows.origin}: a table cannot hold {rows.dtype} of shape {rows.shape}")


def _add_graph(work: Work, dataset: Dataset, name: str, items: dict[str, Item]) -> None:
    if "edge_index" in items:
        add_named_graph(work, dataset, name, items.pop("edge_index"))
    edges = dataset.graphs[name]
    if "num_nodes" in items:
        counts = _counts(work, items.pop("num_nodes"))
        if edges.src_type == edges.dst_type and counts[0] != counts[-1]:
            edges.src_type, edges.dst_type = private_ends(name, are_two=True)
        dataset.counts.update({edges.src_type: counts[0], edges.dst_type: counts[-1]})
    for leaf, item in items.items():
        rows = as_rows(work, item)
        if _SUPERVISION.fullmatch(leaf) and "edge_label_index" in "".join(items):
            work.note(f"skipped {rows.origin}: it is about the pairs to predict, not the graph's edges")
        else:
            _keep(work, edges.features, leaf, narrowed(work, rows).flat() if isinstance(item, Sheet) else rows)


def _add_node_type(work: Work, dataset: Dataset, node_type: str, items: dict[str, Item]) -> None:
    for leaf, item in items.items():
        if leaf == "num_nodes":
            dataset.counts[node_type] = _counts(work, item)[0]
        else:
            _keep(work, dataset.tables, table_name(node_type, leaf), as_rows(work, item))
    if "y" in items:
        name = table_name(node_type, "y")
        dataset.tables[name] = labels.settled(work, dataset, name, node_type, dataset.tables[name])


def _is_edge_feature(work: Work, leaf: str, item: Item, edges: EdgeList, node_count: int | None) -> bool:
    """As in PyG: by its length, or where nodes and edges are as many, by its name."""
    if leaf in ("edge_attr", "weight"):
        return True
    if not isinstance(item, LazyArray) or len(item) != len(edges.pairs) or leaf.endswith("_index"):
        return False
    if leaf.startswith("edge_") or leaf == "weights":
        return True
    if node_count is None:
        node_count = edges.pairs.max() + 1
    if len(item) == node_count and role_of(leaf) is None:
        work.note(f"{item.origin} has a row for each node and for each edge: kept it with the nodes")
    return len(item) != node_count and len(item) > 2


def _take_edge_tables(work: Work, dataset: Dataset, name: str, items: dict[str, Item]) -> None:
    """Moves to the graph those of the untyped arrays, and of the dataset's masks, that are about its edges."""
    edges = dataset.graphs[name]
    count = dataset.counts.get(edges.src_type)
    leaves = [key for key, item in items.items() if _is_edge_feature(work, key, item, edges, count)]
    _add_graph(work, dataset, name, {"weight" if leaf == "weights" else leaf: items.pop(leaf) for leaf in leaves})
    for split, mask in list(dataset.masks.items()):
        if count is not None and count not in mask.shape and mask.shape == (len(edges.pairs),):
            edges.features[split.removesuffix("idx") + "mask"] = dataset.masks.pop(split)


def read_bundle(work: Work, origin: str, items: dict[str, Item]) -> Dataset:
    """Keys are `x`, `paper/x` for a node type, or `author/writes/paper/edge_index` for an edge type."""
    groups: dict[str, dict[str, Item]] = defaultdict(dict)
    for key, item in _with_keys(work, origin, items).items():
        prefix, _, leaf = key.rpartition("/")
        groups[prefix][leaf] = item
    groups.setdefault("", {})
    groups = {prefix: _by_role(work, origin, group) for prefix, group in groups.items()}

    dataset = Dataset()
    for prefix, group in groups.items():
        if ERASED in group:
            dataset.erased[prefix] = integers(as_rows(work, group.pop(ERASED)))
    plain = groups.pop("")
    if "num_nodes" in plain:
        dataset.counts[""] = _counts(work, plain.pop("num_nodes"))[0]
    if work.name is not None and not any(role_of(key) in ROLES for key in plain):
        raise InvalidInputError(ONE_ARRAY)
    _take_splits(work, dataset, origin, "", plain)
    core = {role: plain.pop(role) for role in ROLES if role in plain}
    if core:
        add_by_role(work, dataset, core)
    dataset.needs_source |= bool(plain or groups or dataset.masks or "num_nodes" in items)
    for name in dataset.graphs:
        _take_edge_tables(work, dataset, name, plain)
    if not dataset.graphs and "graph" in work.db.graphs():
        plain = {f"graph/{leaf}" if leaf in ("edge_attr", "weight") else leaf: item for leaf, item in plain.items()}
    _add_node_type(work, dataset, "", plain)

    for prefix, group in groups.items():
        if "edge_index" in group or prefix in dataset.graphs:
            _add_graph(work, dataset, prefix, group)
        else:
            _take_splits(work, dataset, origin, prefix, group)
            _add_node_type(work, dataset, prefix, group)
    if len(items) > 1 and not dataset.graphs and not any(role_of(key.split("/")[-1]) for key in [*items, *work.keys]):
        work.note(f"{origin}: no array has a usual name, so each kept its own; `keys={{'x': 'KEY'}}` renames one")
    return dataset
