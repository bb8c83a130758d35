"""What the catalog says about each table, graph, node type, plan and tag.

Decoding checks types, and each record checks its own sizes, so that native code can trust them.
"""

from ..ancestry import AncestorRecord
from .blobs import ID_BITS, Blob, blobs_in, new_id
from .graphs import OFFSET_BYTES, GraphIndex, GraphRecord, IndexedTable, Level, Ordered
from .node_types import NodeTypeRecord
from .plans import Alternative, Forecast, LayoutTable, Origin, PlanOptions, PlanRecord, TraceRecord, TraceTable
from .tables import MAX_DIMENSIONS, MAX_ROWS, CodecRecord, OptimizerRecord, Segment, TableRecord
from .tags import TagRecord

Record = TableRecord | GraphRecord | NodeTypeRecord | PlanRecord | TagRecord | AncestorRecord

__all__ = [
    "ID_BITS",
    "MAX_DIMENSIONS",
    "MAX_ROWS",
    "OFFSET_BYTES",
    "Alternative",
    "Blob",
    "CodecRecord",
    "Forecast",
    "GraphIndex",
    "GraphRecord",
    "IndexedTable",
    "LayoutTable",
    "Level",
    "NodeTypeRecord",
    "OptimizerRecord",
    "Ordered",
    "Origin",
    "PlanOptions",
    "PlanRecord",
    "Record",
    "Segment",
    "TableRecord",
    "TagRecord",
    "TraceRecord",
    "TraceTable",
    "blobs_in",
    "new_id",
]
