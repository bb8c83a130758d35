"""Files on disk: blobs, the catalog, locks and commits. docs/format.md describes the bytes."""
