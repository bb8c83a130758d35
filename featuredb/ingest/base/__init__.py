"""What every stage of an import uses: options, limits, lazy arrays and scratch space."""
