"""Carries a schema out: numbers the nodes, checks the parts against one another, and writes them."""
