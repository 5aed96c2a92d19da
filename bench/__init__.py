"""Benchmarks: `python -m bench` checks and times models, and `python -m bench.memory` measures their memory."""
