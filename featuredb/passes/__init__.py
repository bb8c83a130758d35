"""Passes over the whole graph: each node gets a sum of its neighbours' rows, within a memory budget."""
