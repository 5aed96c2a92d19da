"""Benchmarks of `nox.generation`."""
