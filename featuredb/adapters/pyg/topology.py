"""Whether a loader maps its graphs or reads them from disk, and how it then divides its memory."""

from __future__ import annotations

from typing import Any

from ..._sizes import format_size, parse_size
from ...io.backend import check_io, fits_in_memory
from ...stream.options import default_memory
from .sampler import NeighborSampler

_SHARE = 0.4  # both reads fall as their memory grows, and a stream has scratch as well
_ENOUGH_BYTES = 32 << 20


def settle(sampler: NeighborSampler, table_bytes: int, reading: dict[str, Any]) -> tuple[int | None, list[str]]:
    """The bytes for sampling from disk, which it takes from `reading`'s memory, or None; and notes for `explain`."""
    graph_bytes, io = sum(graph._nbytes for graph in sampler._graphs.values()), check_io(reading.get("io", "auto"))
    notes = [
        f"graph {sampler._graphs[key].name!r} has no current index of these times or weights, so each draw reads "
        "a whole neighbourhood; tx.index_graph builds one"
        for key, route in sampler._walk.routes.items()
        if route.relation.lacks_index
    ]
    if io == "mmap" or not graph_bytes or (io == "auto" and fits_in_memory(graph_bytes)):
        return None, notes
    sampler._read_from_disk(io)
    given = reading.get("memory")
    total = default_memory() if given is None else parse_size(given, "memory", table_bytes + graph_bytes)
    own = min(int(_SHARE * total), max(graph_bytes // 4, _ENOUGH_BYTES))
    if given is not None:
        reading["memory"] = total - own
    sizes = f"{format_size(graph_bytes)} of edges are sampled from disk, in a further {format_size(own)} of memory"
    return own, [f"{sizes}; those reads are not counted above", *notes]
