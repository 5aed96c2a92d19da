"""Decides which nodes share a kernel, and builds the kernels."""
