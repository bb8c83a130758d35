"""Erasing nodes, by the schema: from tables, graphs, lists, the id map, plans and copies."""

from .eraser import Erasure, erase_nodes
from .guards import predates_erasure, refuse_edges_of_erased

__all__ = ["Erasure", "erase_nodes", "predates_erasure", "refuse_edges_of_erased"]
