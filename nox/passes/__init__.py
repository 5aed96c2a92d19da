"""Graph-to-graph passes, one to a file."""
