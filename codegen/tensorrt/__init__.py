"""The TensorRT target: engines for the regions that TensorRT takes, and the Triton target for all else."""
