"""Training steps beside eager torch and `torch.compile`."""
