"""Brings outside formats into a store, and writes a store back out. See docs/import.md."""

from .export.exporting import export_data
from .idmap import IdMap
from .importing import Imported, import_data
from .schema.spec import Edges, History, Nodes, Task

__all__ = ["Edges", "History", "IdMap", "Imported", "Nodes", "Task", "export_data", "import_data"]
