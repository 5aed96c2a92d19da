"""What users touch: graphs, tensors, factories, control flow, `compile` and the compiled module."""
