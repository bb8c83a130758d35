"""Named arrays, from one file or a folder of them, sorted into the store's tables and graphs by their names."""

from __future__ import annotations

from collections import defaultdict

from ...errors import InvalidInputError
from ...storage.names import SPLITS, table_name
from ..base.lazy import LazyArray, integers, is_storable, marked, paired
from ..base.words import role_of
from ..base.work import Work
from ..formats.sparse import Sparse
from .dataset import Dataset, EdgeList, edge_index
from .joining import Item, as_edges, as_rows, assemble, edge_values

_ASSEMBLED = ("x", "y", "edge_index", *SPLITS)


def _with_keys(work: Work, origin: str, items: dict[str, Item]) -> dict[str, Item]:
    """Apply --key NAME=KEY."""
    for key in work.keys.values():
        if key not in items:
            raise InvalidInputError(f"{origin} has no array {key!r}; it has {', '.join(sorted(items)[:30])}")
    chosen = {"edge_index" if name == "graph" else name: items[key] for name, key in work.keys.items()}
    for name in chosen.keys() & items.keys() - set(work.keys.values()):
        work.note(f"{origin}: skipped {name}, whose name --key gave to another array")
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
    if isinstance(transposed := items.get("adj_t"), Sparse) and "edge_index" not in items:
        pairs = transposed.pairs.map(lambda _, chunk: chunk[:, ::-1], transposed.pairs.dtype)
        items["edge_index"] = Sparse(transposed.shape[::-1], pairs, transposed.values)
        del items["adj_t"]

    rivals = defaultdict(list)
    for key in items:
        rivals[role_of(key)].append(key)
    for role, keys in rivals.items():
        if role is None:
            continue
        if role not in keys and len(keys) > 1:
            raise InvalidInputError(
                f"{origin}: {' and '.join(keys)} could each be {role}; choose with --key {role}=KEY"
            )
        key = role if role in keys else keys[0]
        item = items.pop(key)
        items[role] = _split_ids(work, key, item) if role in SPLITS else item
    return items


def _split_ids(work: Work, key: str, item: Item) -> Item:
    if "mask" not in key.lower() and not (isinstance(item, LazyArray) and item.dtype == bool):
        return item
    mask = as_rows(work, item).flat()
    if len(mask.shape) == 2:
        work.note(f"{mask.origin} holds {mask.shape[1]} splits: took the first")
        mask = mask.map(lambda _, chunk: chunk[:, 0], mask.dtype, ())
    if len(mask.shape) != 1 or not mask.all(lambda chunk: (chunk == 0) | (chunk == 1)):
        raise InvalidInputError(f"{mask.origin} is not a mask of zeros and ones")
    return marked(mask)


def _counts(work: Work, item: Item) -> list[int]:
    rows = integers(as_rows(work, item))
    if rows.shape not in ((1,), (2,)) or not rows.all(lambda chunk: chunk >= 0):
        raise InvalidInputError(f"{rows.origin} is not a count of nodes")
    return rows.load().tolist()


def _keep(work: Work, tables: dict[str, LazyArray], name: str, rows: LazyArray) -> None:
    if is_storable(rows.dtype) and rows.row_bytes:
        tables[name] = rows
    elif name.rpartition("/")[2] in ("x", "y"):
        raise InvalidInputError(f"{rows.origin} holds {rows.dtype} of shape {rows.shape}, which a table cannot")
    else:
        work.note(f"skipped {rows.origin}: a table cannot hold {rows.dtype} of shape {rows.shape}")


def _add_graph(work: Work, dataset: Dataset, name: str, items: dict[str, Item]) -> None:
    if "edge_index" in items:
        found = as_edges(work, items.pop("edge_index"))
        dataset.add_graph(name, found.pairs).features = found.features
    edges = dataset.graphs[name]
    if "num_nodes" in items:
        counts = _counts(work, items.pop("num_nodes"))
        if edges.src_type == edges.dst_type and counts[0] != counts[-1]:
            edges.src_type, edges.dst_type = f"{name}/source", f"{name}/destination"
        dataset.counts.update({edges.src_type: counts[0], edges.dst_type: counts[-1]})
    for leaf, item in items.items():
        _keep(work, edges.features, leaf, edge_values(work, item))


def _add_node_type(work: Work, dataset: Dataset, node_type: str, items: dict[str, Item]) -> None:
    for leaf, item in items.items():
        if leaf == "num_nodes":
            dataset.counts[node_type] = _counts(work, item)[0]
        else:
            _keep(work, dataset.tables, table_name(node_type, leaf), as_rows(work, item))


def _is_edge_feature(leaf: str, item: Item, edges: EdgeList) -> bool:
    has_edge_rows = isinstance(item, LazyArray) and len(item) == len(edges.pairs)
    return leaf in ("edge_attr", "weight") or (has_edge_rows and (leaf.startswith("edge_") or leaf == "weights"))


def read_bundle(work: Work, origin: str, items: dict[str, Item]) -> Dataset:
    """Keys are `x`, `paper/x` for a node type, or `author/writes/paper/edge_index` for an edge type."""
    groups: dict[str, dict[str, Item]] = defaultdict(dict)
    for key, item in _with_keys(work, origin, items).items():
        prefix, _, leaf = key.rpartition("/")
        groups[prefix][leaf] = item
    groups.setdefault("", {})
    groups = {prefix: _by_role(work, origin, group) for prefix, group in groups.items()}

    dataset = Dataset()
    plain = groups.pop("")
    if "num_nodes" in plain:
        dataset.counts[""] = _counts(work, plain.pop("num_nodes"))[0]
    if work.name is not None and not plain.keys() & set(_ASSEMBLED):
        raise InvalidInputError("--name serves a source with one array; for others use --key NAME=KEY")
    if core := {role: plain.pop(role) for role in _ASSEMBLED if role in plain}:
        assemble(work, dataset, core)
    for name, edges in dataset.graphs.items():
        leaves = [k for k, item in plain.items() if _is_edge_feature(k, item, edges)]
        _add_graph(work, dataset, name, {"weight" if leaf == "weights" else leaf: plain.pop(leaf) for leaf in leaves})
    if not dataset.graphs and "graph" in work.db.graphs():
        plain = {f"graph/{leaf}" if leaf in ("edge_attr", "weight") else leaf: item for leaf, item in plain.items()}
    _add_node_type(work, dataset, "", plain)

    for prefix, group in groups.items():
        if "edge_index" in group or prefix in dataset.graphs:
            _add_graph(work, dataset, prefix, group)
        else:
            _add_node_type(work, dataset, prefix, group)
    if len(items) > 1 and not dataset.graphs and not any(name.split("/")[-1] in _ASSEMBLED for name in dataset.tables):
        work.note(f"{origin}: no array has a usual name, so each kept its own; --key x=KEY renames one")
    return dataset
