"""The one sampler: any number of node types, with times and weights, from a map or from disk."""
