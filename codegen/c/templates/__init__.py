"""The hand-scheduled C kernels. Each file here registers its own; see `nox.codegen.registry`."""
