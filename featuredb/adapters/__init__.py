"""featuredb inside other frameworks. Each of `pyg`, `dgl` and `torch` imports only its own."""
