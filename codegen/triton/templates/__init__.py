"""The hand-scheduled Triton kernels. Each file here registers its own; see `nox.codegen.registry`."""
