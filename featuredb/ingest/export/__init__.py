"""Writes a store's tables and graphs out."""
