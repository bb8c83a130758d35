"""Erasing nodes, by the schema: from tables, graphs, lists, the id map, plans and copies."""

from .eraser import Erasure, erase_nodes
from .guards import refuse_edges_of_erased

__all__ = ["Erasure", "erase_nodes", "refuse_edges_of_erased"]
