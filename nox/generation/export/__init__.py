"""Exports a generator as a C library."""
