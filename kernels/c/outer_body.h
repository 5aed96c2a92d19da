/* Sums of outer products, in register tiles, and the packing of their operands. */

#define LINES_AHEAD 4 /* of a source, which are prefetched: they lie too far apart for the processor to guess */

NOX_INLINE void outer_line(vector (*sums)[NOX_VECTORS], const float *left, const float *right, const int height, const int vectors) {
    vector line[NOX_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) line[v] = ((const vector *)right)[v];
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = plus_product(sums[r][v], line[v], in_each_lane(left[r]));
}

NOX_INLINE void outer_tile(const nox_outer_products *p, const float *left, const float *right, float *target, const int height,
                           const int vectors) {
    const int64_t left_step = p->left_step, right_step = p->right_step;
    vector sums[NOX_TILE_ROWS][NOX_VECTORS];
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[r][v] = (vector){0};
            if (v * NOX_LANES % 16 == 0) __builtin_prefetch(target + r * p->width + v * NOX_LANES, 1);
        }
    int64_t lines = p->k_size;
    /* With narrow vectors a line is so little work that counting would take a good part of the time. */
    if (NOX_LANES < 16 && vectors == NOX_VECTORS)
        for (; lines >= 4; lines -= 4)
            UNROLLED for (int i = 0; i < 4; i++, left += left_step, right += right_step) outer_line(sums, left, right, height, vectors);
    for (; lines; lines--, left += left_step, right += right_step) outer_line(sums, left, right, height, vectors);

    /* Read afresh, or the compiler would work out every address before the loop and keep them on the stack. */
    __asm__("" : "+r"(p), "+r"(target));
    const int64_t width = p->width;
    if (p->resume) {
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += ((const vector *)(target + r * width))[v];
    }
    UNROLLED for (int r = 0; r < height; r++, target += width)
        UNROLLED for (int v = 0; v < vectors; v++) ((vector *)target)[v] = sums[r][v];
}

#define OUTER_HEIGHTS(F, vectors) F(1, vectors) F(2, vectors) F(3, vectors) F(4, vectors) F(5, vectors) F(6, vectors)
#if NOX_VECTORS == 4
#define OUTER_SHAPES(F) OUTER_HEIGHTS(F, 1) OUTER_HEIGHTS(F, 2) OUTER_HEIGHTS(F, 3) OUTER_HEIGHTS(F, 4)
#else
#define OUTER_SHAPES(F) OUTER_HEIGHTS(F, 1) OUTER_HEIGHTS(F, 2)
#endif
#define DEFINE_OUTER(height, vectors) \
    static void outer_##height##_##vectors(const nox_outer_products *p, const float *left, const float *right, float *target) { \
        outer_tile(p, left, right, target, height, vectors); \
    }
#define MENTION_OUTER(height, vectors) outer_##height##_##vectors,
OUTER_SHAPES(DEFINE_OUTER)
static void (*const outer_tiles[])(const nox_outer_products *, const float *, const float *, float *) = {OUTER_SHAPES(MENTION_OUTER)};

void nox_sum_outer_products(const nox_outer_products *p) {
    for (int64_t column = 0; column < p->columns; column += NOX_TILE_COLUMNS) {
        const int64_t vectors = nox_min(NOX_VECTORS, nox_ceil_div(p->columns - column, NOX_LANES));
        const float *left = p->left;
        for (int64_t row = 0; row < p->rows; row += NOX_TILE_ROWS, left += p->strip_step)
            outer_tiles[(vectors - 1) * NOX_TILE_ROWS + nox_min(p->rows - row, NOX_TILE_ROWS) - 1](p, left, p->right + column,
                                                                                                   p->sums + row * p->width + column);
    }
}

void nox_pack_strips(const float *const *sources, int64_t k_size, int64_t rows, float *strips) {
    for (int64_t k = 0; k < k_size; k++) {
        const float *const source = sources[k], *const ahead = sources[nox_min(k + LINES_AHEAD, k_size - 1)];
        float *target = strips + k * NOX_TILE_ROWS;
        int64_t row = 0;
        for (; row + NOX_TILE_ROWS <= rows; row += NOX_TILE_ROWS, target += k_size * NOX_TILE_ROWS) {
            __builtin_prefetch(ahead + row);
            __builtin_memcpy(target, source + row, NOX_TILE_ROWS * sizeof(float));
        }
        UNROLLED for (int r = 0; r < NOX_TILE_ROWS - 1; r++)
            if (row + r < rows) target[r] = source[row + r];
    }
}

void nox_pack_lines(const float *const *sources, int64_t k_size, int64_t taps, int64_t length, float *lines, int64_t width) {
    const int64_t last = (taps * length - 1) / NOX_LANES * NOX_LANES;
    for (int64_t k = 0; k < k_size; k++) {
        *(vector *)(lines + k * width + last) = (vector){0};
        for (int64_t tap = 0; tap < taps; tap++) {
            const float *const source = sources[k * taps + tap], *const ahead = sources[nox_min(k + LINES_AHEAD, k_size - 1) * taps + tap];
            float *const target = lines + k * width + tap * length;
            if (length < NOX_LANES) {
                UNROLLED for (int i = 0; i < NOX_LANES - 1; i++)
                    if (i < length) target[i] = source[i];
                continue;
            }
            for (int64_t i = 0; i < length - NOX_LANES; i += NOX_LANES) {
                __builtin_prefetch(ahead + i);
                *(vector *)(target + i) = *(const vector *)(source + i);
            }
            *(vector *)(target + length - NOX_LANES) = *(const vector *)(source + length - NOX_LANES); /* it may overlap the others */
        }
    }
}
