/* Transposes a matrix of floats, one square of vectors at a time. */

/* Interleaving each line with the one half a square below, log2(lanes) times over, transposes the square. */
static void transpose_square(const float *source, int64_t source_stride, float *target, int64_t target_stride) {
    vector lines[NOX_LANES], zipped[NOX_LANES];
    UNROLLED for (int r = 0; r < NOX_LANES; r++) lines[r] = *(const vector *)(source + r * source_stride);
    UNROLLED for (int round = 0; round < __builtin_ctz(NOX_LANES); round++) {
        UNROLLED for (int r = 0; r < NOX_LANES / 2; r++) {
            zipped[2 * r] = ZIP(lines[r], lines[r + NOX_LANES / 2], 0);
            zipped[2 * r + 1] = ZIP(lines[r], lines[r + NOX_LANES / 2], NOX_LANES / 2);
        }
        UNROLLED for (int r = 0; r < NOX_LANES; r++) lines[r] = zipped[r];
    }
    UNROLLED for (int r = 0; r < NOX_LANES; r++) *(vector *)(target + r * target_stride) = lines[r];
}

void nox_transpose(const float *source, int64_t source_stride, int64_t rows, int64_t columns, float *target,
                   int64_t target_stride) {
    const int64_t whole_rows = rows - rows % NOX_LANES, whole_columns = columns - columns % NOX_LANES;
    for (int64_t r = 0; r < whole_rows; r += NOX_LANES)
        for (int64_t c = 0; c < whole_columns; c += NOX_LANES)
            transpose_square(source + r * source_stride + c, source_stride, target + c * target_stride + r, target_stride);
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; c++)
            target[c * target_stride + r] = source[r * source_stride + c];
}
