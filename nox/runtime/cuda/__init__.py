"""Runs cubins and CUDA graphs through the driver."""
