/* Transposes a matrix of floats, one square of vectors at a time. */

#if NOX_LANES == 8
/* AVX2 shuffles cheaply only within halves. So halves change places first, and then four squares of four are transposed. */
NOX_INLINE void transpose_square(const float *source, int64_t source_stride, float *target, int64_t target_stride) {
    vector halves[2][4];
    UNROLLED for (int r = 0; r < 4; r++) {
        const vector upper = *(const vector *)(source + r * source_stride), lower = *(const vector *)(source + (r + 4) * source_stride);
        halves[0][r] = __builtin_shufflevector(upper, lower, 0, 1, 2, 3, 8, 9, 10, 11);
        halves[1][r] = __builtin_shufflevector(upper, lower, 4, 5, 6, 7, 12, 13, 14, 15);
    }
    UNROLLED for (int half = 0; half < 2; half++) {
        const vector *const lines = halves[half];
        const vector even[2] = {ZIP_QUARTETS(lines[0], lines[2], 0), ZIP_QUARTETS(lines[0], lines[2], 2)};
        const vector odd[2] = {ZIP_QUARTETS(lines[1], lines[3], 0), ZIP_QUARTETS(lines[1], lines[3], 2)};
        UNROLLED for (int pair = 0; pair < 2; pair++, target += 2 * target_stride) {
            *(vector *)target = ZIP_QUARTETS(even[pair], odd[pair], 0);
            *(vector *)(target + target_stride) = ZIP_QUARTETS(even[pair], odd[pair], 2);
        }
    }
}
#else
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
#endif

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
