"""Trainable rows, with no framework in them. See docs/embeddings.md."""
