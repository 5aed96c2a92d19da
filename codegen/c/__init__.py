"""The C back end: SIMD and OpenMP, built with `cc` and loaded with ctypes."""
