/* With debug=True every access is checked against its buffer. A stray one is redirected, and noted for the host. */

extern _Thread_local int64_t nox_stray[2] __attribute__((visibility("hidden"))); /* whether there was one, and its offset */

NOX_INLINE int64_t nox_checked_span(int64_t offset, int64_t count, int64_t size) {
    if (count == 0 || (offset >= 0 && offset + count <= size)) return offset;
    if (!nox_stray[0]) nox_stray[0] = 1, nox_stray[1] = offset < 0 ? offset : offset + count - 1;
    return 0;
}

NOX_INLINE int64_t nox_checked(int64_t offset, int64_t size) { return nox_checked_span(offset, 1, size); }
