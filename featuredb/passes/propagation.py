"""`db.propagate`, and what any pass that writes a table must check first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .._arrays import one_of, whole_number
from .._sizes import Size, parse_size
from ..errors import InvalidInputError
from ..io.threads import Threads
from ..schema import UNTYPED
from ..storage import indexes, tables
from ..storage.inputs import Passes
from ..storage.meanings import NODE
from ..storage.records import TableRecord, blobs_in
from ..storage.rows import Rows
from ..storage.state import State
from ..storage.store import check_name
from ..storage.writing import Staging
from .edges import Inflow
from .sums import NORMS, Pass, dtype_of_sums


def check_out(state: State, out: Any, replace: bool) -> str:
    if check_name(out) in state.graphs:
        raise InvalidInputError(f"out={out!r} is a graph; choose another name")
    if out in state.tables and not replace:
        raise InvalidInputError(f"table {out!r} exists; pass replace=True, or choose another name")
    return out


def destination_count(state: State, table: str, graph: str) -> int:
    """Checks that the table has a row for each source. A node type's further rows are nodes without edges."""
    rows = state.find("table", table)
    record = state.find("graph", graph)
    meaning = rows.meaning
    ends = record.meaning.ends
    is_of_sources = meaning.per == NODE and (ends[0] == meaning.owner if ends else not record.bipartite)
    if ends and meaning.per == NODE and meaning.owner not in ("", ends[0]):
        raise InvalidInputError(
            f"table {table!r} is not one of the sources of graph {graph!r}; if its rows are theirs, say so with "
            f"tx.declare({table!r}, of={ends[0] or UNTYPED!r})"
        )
    if rows.rows < record.num_src or (rows.rows > record.num_src and not is_of_sources):
        raise InvalidInputError(
            f"table {table!r} has {rows.rows:,} rows, but graph {graph!r} has {record.num_src:,} sources"
        )
    if not rows.decoded_row_bytes:
        raise InvalidInputError(f"the rows of table {table!r} are empty")
    return record.num_dst if record.bipartite else rows.rows


def written(
    staging: Staging, name: str, chunks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: np.dtype
) -> TableRecord:
    """A table of that shape. If it cannot fit on the disk, it is refused before any of it is made."""
    staging.require(int(np.prod(shape)) * dtype.itemsize, f"table {name!r}")

    def read() -> Iterator[np.ndarray]:
        yield np.empty((0, *shape[1:]), dtype)
        yield from (chunk.reshape(len(chunk), *shape[1:]) for chunk in chunks)

    return tables.put(staging, name, Passes(read, shape))


def discard(staging: Staging, table: TableRecord) -> None:
    """Frees a table that was only a step on the way. One that is in the store stays."""
    staging.discard({blob.id for blob in blobs_in(table)})


def propagate(
    staging: Staging,
    state: State,
    table: str,
    out: Any,
    graph: str,
    norm: str,
    self_loops: bool,
    weight: str | None,
    hops: int | None,
    memory: Size,
    replace: bool,
    threads: Threads,
) -> dict[str, TableRecord]:
    names = [check_out(state, name, replace) for name in (out if isinstance(out, list | tuple) else [out])]
    count = len(names) if hops is None else whole_number(hops, "hops", 1)
    if not names or len(set(names)) < len(names) or (isinstance(out, list | tuple) and len(names) != count):
        raise InvalidInputError(f"out must be one name, or a different name for each hop, not {out!r:.200}")
    num_dst = destination_count(state, table, graph)
    source = state.tables[table]
    record = state.graphs[graph]
    one_of(norm, NORMS, "norm")
    if not isinstance(self_loops, bool | np.bool_):
        raise InvalidInputError(f"self_loops must be True or False, not {self_loops!r}")
    if record.bipartite and (self_loops or count > 1):
        raise InvalidInputError(f"graph {graph!r} is bipartite, so it takes neither self-loops nor a second hop")
    memory_bytes = parse_size(memory, "memory", source.nbytes)
    made: dict[str, TableRecord] = {}
    shape = (num_dst, *source.row_shape)
    dtype = dtype_of_sums(source.numpy_dtype)
    staging.require(max(len(names), min(count, 2)) * int(np.prod(shape)) * dtype.itemsize, "propagating")
    edges = Inflow(staging.folder, record, num_dst, "added" if self_loops else "as stored")
    if weight is not None:
        indexes.column_of(graph, record, state.tables, weight, "weight")
        edges.weigh(weight, state.tables[weight], may_be_negative=norm == "sum")
    for left in range(count, 0, -1):
        is_kept = left <= len(names)
        name = names[-left] if is_kept else f"hop {count - left + 1}"
        sums = Pass(Rows(staging.folder, table, source, "auto"), edges, norm, memory_bytes, threads=threads)
        result = written(staging, name, sums, shape, dtype)
        if table not in made:
            discard(staging, source)
        if is_kept:
            made[name] = result
        table = name
        source = result
    return made
