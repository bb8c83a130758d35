"""Look-ahead for fresh batches."""
