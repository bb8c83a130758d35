"""Bytes as arrays, or as tables with columns. Nothing here decides what a column means."""
