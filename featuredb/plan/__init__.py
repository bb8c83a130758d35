"""Plans: trace, hot set, layout under a budget, packing and replay. docs/architecture.md explains the steps."""
