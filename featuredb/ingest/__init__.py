"""Brings outside formats into a store, and writes a store back out. See docs/import.md."""

from .export.exporting import export_data
from .idmap import IdMap
from .importing import Imported, import_data
from .schema.spec import Edges, Nodes

__all__ = ["Edges", "IdMap", "Imported", "Nodes", "export_data", "import_data"]
