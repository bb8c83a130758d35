"""Brings outside formats into a store, and writes a store back out. See docs/import.md."""

from .export.arrays import export_data
from .idmap import IdMap
from .importing import Imported, import_data

__all__ = ["IdMap", "Imported", "export_data", "import_data"]
