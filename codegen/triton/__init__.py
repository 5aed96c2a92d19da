"""The Triton back end. `printer` turns a launch into a kernel's source; `backend` launches and builds the kernels."""
