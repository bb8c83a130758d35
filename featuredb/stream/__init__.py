"""Look-ahead for batches that are read once."""
