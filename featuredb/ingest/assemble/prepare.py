"""Checks a dataset's parts against one another, and applies the options that change them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...errors import InvalidInputError
from ...storage.names import MASKS, SPLITS, leaf_of, prefix_of, table_name
from ..base import limits
from ..base.bitmap import Bitmap
from ..base.lazy import (
    BOOL,
    LazyArray,
    converted,
    in_memory,
    integers,
    is_float,
    is_table,
    marked,
    span,
    where_true,
)
from ..base.work import Work
from . import appending, labels, leaks
from .dataset import Dataset
from .numbering import within
from .undirected import settle_direction

# An id above both of these is likelier a name than a row's number.
_PLAIN_NODES = 1 << 24
_NODES_PER_EDGE = 1000


def _count_from_edges(dataset: Dataset, node_type: str) -> int:
    edge_count = sum(len(edges.pairs) for edges in dataset.graphs.values())
    limit = max(_PLAIN_NODES, _NODES_PER_EDGE * edge_count)
    count = 0
    cause = f"the node id {{}} is too large for a graph of {edge_count:,} edges; if it is a row's, pass `num_nodes=`"
    for edges in dataset.graphs.values():
        if node_type in (edges.src_type, edges.dst_type):
            ids = edges.pairs
            if edges.src_type != edges.dst_type:
                ids = ids.column(int(node_type == edges.dst_type))
            count = max(count, ids.refusing(lambda chunk: chunk > limit, cause).max() + 1)
    return count


def _check_tables(work: Work, dataset: Dataset) -> None:
    """Features and labels say how many nodes there are."""
    for name, rows in dataset.all_tables().items():
        if not is_table(rows):
            raise InvalidInputError(f"{rows.origin} holds {rows.dtype} of shape {rows.shape}, which a table cannot")
        if rows.row_bytes > limits.ROW_BYTES and not rows.attachment:
            raise InvalidInputError(
                f"{rows.origin} has shape {rows.shape}: a row of {rows.row_bytes:,} bytes is over the limit of "
                f"{limits.ROW_BYTES:,}"
            )
        node_type, _, leaf = name.rpartition("/")
        if leaf in ("x", "y") and name in dataset.tables and dataset.is_by_node(name) and not dataset.is_restored:
            count = dataset.counts.setdefault(node_type, len(rows))
            if len(rows) != count:
                raise InvalidInputError(f"{rows.origin} has {len(rows):,} rows, but there are {count:,} nodes")
            if leaf == "y" and not dataset.is_as_given and work.negative_labels not in labels.KEEPING_SIGNS:
                dataset.tables[name] = labels.normalised(rows)


def _check_graphs(dataset: Dataset) -> None:
    """Edges and masks give the count of a node type for which no table has."""
    for edges in dataset.graphs.values():
        for node_type in [end for end in (edges.src_type, edges.dst_type) if end not in dataset.counts]:
            masks = [mask for name, mask in dataset.masks.items() if prefix_of(name) == node_type]
            dataset.counts[node_type] = max([_count_from_edges(dataset, node_type), *(max(m.shape) for m in masks)])
        edges.pairs = _within(edges.pairs, dataset.counts[edges.src_type], dataset.counts[edges.dst_type])
        for rows in edges.features.values():
            if len(rows) != len(edges.pairs):
                raise InvalidInputError(f"{rows.origin} has {len(rows):,} rows for {len(edges.pairs):,} edges")


def _check_splits(work: Work, dataset: Dataset) -> None:
    """Masks become lists."""
    for name, rows in dataset.tables.items():
        node_type, _, leaf = name.rpartition("/")
        if leaf in SPLITS and node_type in dataset.counts and not dataset.is_restored:
            if len(rows.flat().shape) != 1:
                raise InvalidInputError(f"{rows.origin} has shape {rows.shape}, but a split is a list of node ids")
            dataset.tables[name] = _listed(work, integers(rows.flat()), dataset.counts[node_type])
    for name, mask in dataset.masks.items():
        node_type = prefix_of(name)
        if name in dataset.tables and dataset.is_as_given:
            continue
        if name in dataset.tables or not dataset.numbered.get(node_type, True):
            cause = f"{name} is given twice" if name in dataset.tables else "the nodes' ids are not 0, 1, 2 and so on"
            raise InvalidInputError(f"{mask.origin} cannot be matched to the nodes: {cause}")
        dataset.tables[name] = _from_mask(work, mask, dataset.counts.get(node_type, max(mask.shape)))


def _check(work: Work, dataset: Dataset) -> None:
    """Settle the count of each node type, and make every id fail, once it is read, if it lies outside."""
    if work.num_nodes is not None:
        count = dataset.counts.setdefault(next(iter(dataset.numbered), ""), work.num_nodes)
        if count != work.num_nodes:
            raise InvalidInputError(f"`num_nodes=` is {work.num_nodes:,}, but there are {count:,} nodes")
    _check_tables(work, dataset)
    _check_graphs(dataset)
    _check_splits(work, dataset)
    dataset.counts = {node_type: dataset.counts.get(node_type, 0) for node_type in dataset.order} | dataset.counts


def _listed(work: Work, ids: LazyArray, count: int) -> LazyArray:
    if len(ids) > 2 and ids.all(lambda chunk: (chunk == 0) | (chunk == 1)):
        work.note(f"{ids.origin} holds only zeros and ones: read it as a mask")
        return _from_mask(work, ids, count)
    ids = within(ids, count, "of the graph")
    repeats = len(ids) - Bitmap([ids]).count
    if repeats:
        work.note(f"{ids.origin} repeats {repeats:,} ids, and so does the split")
    return ids


def _from_mask(work: Work, mask: LazyArray, count: int) -> LazyArray:
    """Of several splits, in rows or in columns, the first."""
    if len(mask.shape) == 2 and count in mask.shape:
        mask = mask if len(mask) == count else mask.transposed()
        if mask.shape[1] > 1:
            work.note(f"{mask.origin} holds {mask.shape[1]} splits: took the first")
        mask = mask.column(0)
    if mask.shape != (count,):
        raise InvalidInputError(f"{mask.origin} is a mask of shape {mask.shape}, but there are {count:,} nodes")
    if not mask.all(lambda chunk: (chunk == 0) | (chunk == 1)):
        raise InvalidInputError(f"{mask.origin} is not a mask of zeros and ones")
    return marked(mask)


def _within(pairs: LazyArray, src_count: int, dst_count: int) -> LazyArray:
    counts = np.array([src_count, dst_count] if src_count != dst_count else src_count, np.uint64)
    among = " and ".join(f"{count:,}" for count in counts.reshape(-1))
    return pairs.refusing(lambda chunk: chunk.view(np.uint64) >= counts, f"node {{}} is not among the {among} nodes")


def is_main_features(work: Work, name: str) -> bool:
    return leaf_of(name) == "x" or name == work.name


def is_float_matrix(name: str, rows: LazyArray) -> bool:
    return leaf_of(name) != "y" and is_float(rows.dtype) and len(rows.shape) > 1


def _convert_features(work: Work, dataset: Dataset) -> None:
    """`dtype=` applies to the features, and where it is a float to every other matrix of floats too."""
    for tables in (dataset.tables, dataset.tails, *(edges.features for edges in dataset.graphs.values())):
        for name, rows in tables.items():
            is_main = is_main_features(work, name)
            if is_main:
                work.used |= {"dim", "dtype", "codec"}
            if is_main and work.dim not in (None, rows.width):
                raise InvalidInputError(f"{rows.origin} has shape {rows.shape}, but `dim=` is {work.dim}")
            if work.dtype is None or not (is_main or (is_float(work.dtype) and is_float_matrix(name, rows))):
                continue
            if tables is not dataset.tails:
                tables[name] = converted(rows, work.use("dtype"))
            elif is_main and rows.dtype != work.dtype:
                raise InvalidInputError(f"{name} holds {rows.dtype}, which `append=True` cannot change to {work.dtype}")


def _draw_splits(dataset: Dataset, fractions: Sequence[float], seed: int) -> None:
    """Replace the splits with random ones over the labelled nodes, or over all nodes where there are no labels."""
    node_types = [prefix_of(name) for name in dataset.tables if leaf_of(name) == "y" and dataset.is_by_node(name)]
    if not node_types and "" not in dataset.counts and len(dataset.counts) != 1:
        raise InvalidInputError("`split=` needs labels, or nodes of a single type")
    for node_type in node_types or ([""] if "" in dataset.counts else list(dataset.counts)):
        y = dataset.tables.get(table_name(node_type, "y"))
        nodes = (
            span(0, dataset.counts[node_type], "the split") if y is None else marked(y.map(labels.has_label, BOOL, ()))
        )
        sizes = np.diff(np.round(np.cumsum([0, *fractions]) * len(nodes)).astype(np.int64).clip(max=len(nodes)))
        codes = np.repeat(np.arange(4, dtype=np.uint8), [*sizes, len(nodes) - sizes.sum()])
        np.random.default_rng(seed).shuffle(codes)
        for code, (mask, listed) in enumerate(zip(MASKS, SPLITS, strict=True)):
            drawn = where_true(in_memory(codes, "the split").map(partial(np.equal, code), BOOL), nodes)
            dataset.tables[table_name(node_type, listed)] = drawn
            name = table_name(node_type, mask)
            if name in dataset.tables:
                dataset.tables[name] = Bitmap([drawn]).mask(dataset.counts[node_type])


def finish(work: Work, dataset: Dataset) -> None:
    _check(work, dataset)
    fractions = work.split if isinstance(work.split, list) else dataset.fractions
    if fractions:
        _draw_splits(dataset, fractions, work.use("seed") or 0)
    if not (work.allow_leaks or dataset.is_export):
        leaks.refuse_leaks(work, dataset)
    _convert_features(work, dataset)  # after that check, since rounding could hide a label
    for graph in [name for name, edges in dataset.graphs.items() if name not in dataset.links and not edges.history]:
        settle_direction(work, dataset, graph)
    if dataset.links or not work.undirected:  # links have their reverses anyway
        work.use("undirected")
    if work.append:
        appending.add_edges(work, dataset)
