"""Building a model: `Graph`, `Tensor`, `If` and `Loop`."""
