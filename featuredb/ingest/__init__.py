"""Brings outside formats into a store, and writes a store back out. See docs/import.md."""

from featuredb.ingest.exporting import export_data
from featuredb.ingest.idmap import IdMap
from featuredb.ingest.importing import Imported, import_data

__all__ = ["IdMap", "Imported", "export_data", "import_data"]
