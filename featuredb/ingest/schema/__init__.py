"""Which column is what: the `Nodes` and `Edges` that a user writes, or that inference proposes."""
