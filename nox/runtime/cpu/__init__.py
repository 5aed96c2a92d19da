"""Runs generated C."""
