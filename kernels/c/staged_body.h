/* Matmuls whose weights are not in panels of their own, and so are staged chunk by chunk in a thread's scratch. */

typedef float quartet_of_sums __attribute__((vector_size(16), aligned(4), may_alias));

#define DOT_ROWS 2
#define DOT_COLUMNS 4
#define DOT_AHEAD_BYTES 512 /* in a panel, where the same run of later columns lies */
#define MOST_PREFETCHES 32 /* before a tile; more would only wait for each other */

/* The last panel of a chunk is only as wide as it must be. */
NOX_INLINE int64_t panel_width(int64_t columns_left) { return nox_min(NOX_TILE_COLUMNS, nox_ceil_div(columns_left, NOX_LANES) * NOX_LANES); }

static void copy_lines(const nox_chunk *c, const float *source, int64_t stride) {
    const int64_t k_size = c->k_size, columns = c->columns, whole = columns - columns % NOX_TILE_COLUMNS, width = panel_width(columns - whole);
    float *const room = c->room;
    for (int64_t k = 0; k < k_size; k++, source += stride) {
        for (int64_t n = 0; n < whole; n += NOX_TILE_COLUMNS)
            UNROLLED for (int v = 0; v < NOX_VECTORS; v++) ((vector *)(room + n * k_size))[k * NOX_VECTORS + v] = ((const vector *)(source + n))[v];
        float *const last = room + whole * k_size + k * width;
        int64_t n = 0;
        for (; whole + n + NOX_LANES <= columns; n += NOX_LANES) *(vector *)(last + n) = *(const vector *)(source + whole + n);
        for (; whole + n < columns; n++) last[n] = source[whole + n];
    }
}

/* Fills `count` lines of each panel from line `k`, out of columns that lie `stride` apart. */
static void transpose_run(const nox_chunk *c, const float *source, int64_t stride, int64_t k, int64_t count) {
    for (int64_t n = 0; n < c->columns; n += NOX_TILE_COLUMNS) {
        const int64_t width = panel_width(c->columns - n);
        nox_transpose(source + n * stride, stride, nox_min(width, c->columns - n), count, c->room + n * c->k_size + k * width, width);
    }
}

/* The chunk's columns of the run that holds its line `k`, as floats that lie `run` apart. */
static const float *decoded_run(const nox_chunk *c, int64_t k, float *target) {
    const nox_weights *const w = c->weights;
    const int64_t index = (c->first + k) / w->run;
    nox_quantised_panel panel = *w->quantised;
    panel.words += index * w->run_stride;
    if (panel.scales) panel.scales = (const char *)panel.scales + index * w->scale_stride * (panel.is_bfloat16 ? 2 : 4);
    if (panel.zeros) panel.zeros += index * w->scale_stride;
    w->decode(&(nox_matmul){.quantised = &panel, .width = w->run, .columns = w->run}, c->begin, c->columns, target);
    return target;
}

/* Where float weights hold a column's line `first`, which begins a chunk. */
NOX_INLINE const float *corner(const nox_weights *w, int64_t first, int64_t column) {
    return w->run ? w->floats + first / w->run * w->run_stride + column * w->stride : w->floats + first * w->stride + column;
}

/* Has the tiles fetch, between them, the weights of the chunk that comes next. The decoder looks ahead by itself. */
static void plan_prefetches(nox_chunk *c) {
    const nox_weights *const w = c->weights;
    const bool is_last = c->first + c->k_size == w->k_size;
    const int64_t first = is_last ? 0 : c->first + c->k_size, begin = is_last ? c->begin + c->columns : c->begin;
    const int64_t lines = nox_min(w->chunk_lines, w->k_size - first), columns = nox_min(c->columns, w->columns - begin);
    if (w->quantised || lines == 0 || columns == 0) return;
    c->ahead.piece = (const char *)corner(w, first, begin);
    if (!w->run) c->ahead.pieces = lines, c->ahead.piece_bytes = columns * 4, c->ahead.stride_bytes = w->stride * 4;
    else if (w->stride != w->run) c->ahead.pieces = columns, c->ahead.piece_bytes = lines * 4, c->ahead.stride_bytes = w->stride * 4;
    else c->ahead.pieces = nox_ceil_div(lines, w->run), c->ahead.piece_bytes = columns * w->run * 4, c->ahead.stride_bytes = w->run_stride * 4;
    const int64_t tiles = nox_ceil_div(c->row_count, NOX_TILE_ROWS) * nox_ceil_div(c->columns, NOX_TILE_COLUMNS);
    c->ahead.per_tile = nox_min(MOST_PREFETCHES, nox_ceil_div(c->ahead.pieces * nox_ceil_div(c->ahead.piece_bytes, 64), tiles));
}

NOX_INLINE void prefetch_some(nox_prefetches *ahead) {
    for (int64_t left = ahead->per_tile; left && ahead->pieces; left--) {
        __builtin_prefetch(ahead->piece + ahead->done_bytes, 0, 2);
        if ((ahead->done_bytes += 64) >= ahead->piece_bytes) ahead->done_bytes = 0, ahead->piece += ahead->stride_bytes, ahead->pieces--;
    }
}

/* For few rows, dot products cost less than transposing the chunk. They are slower where runs are short. */
NOX_INLINE bool takes_dots(const nox_chunk *c) { return c->weights->run && c->row_count <= (c->weights->run > 8 * NOX_LANES ? 16 : 8); }

void nox_stage(nox_chunk *c) {
    const nox_weights *const w = c->weights;
    if (takes_dots(c)) {
        for (int64_t k = 0; w->quantised && k < c->k_size; k += w->run) decoded_run(c, k, c->room + k * c->columns);
        return;
    }
    if (c->columns % NOX_LANES) { /* stale floats in the spare lanes could be subnormal, and slow */
        const int64_t whole = c->columns - c->columns % NOX_TILE_COLUMNS, width = panel_width(c->columns - whole);
        for (int64_t k = 1; k <= c->k_size; k++) ((vector *)(c->room + whole * c->k_size + k * width))[-1] = (vector){0};
    }
    if (!w->run) copy_lines(c, corner(w, c->first, c->begin), w->stride);
    for (int64_t k = 0; w->run && k < c->k_size; k += w->run) {
        const float *const source = w->quantised ? decoded_run(c, k, w->quantised->decoded) : corner(w, c->first + k, c->begin);
        transpose_run(c, source, w->stride, k, nox_min(w->run, c->k_size - k));
    }
    plan_prefetches(c);
}

NOX_INLINE void add_line(vector (*sums)[NOX_VECTORS], const float *const *rows, int64_t k, const float *line, const int height, const int vectors) {
    vector weights[NOX_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) weights[v] = ((const vector *)line)[v];
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = plus_product(sums[r][v], weights[v], in_each_lane(rows[r][k]));
}

/* The rows times `panels` panels that are `vectors` wide. `ends` point behind the rows' parts in this chunk. */
NOX_INLINE void multiply_panels(nox_chunk *c, const float *const *ends, int64_t column, int64_t panels, float *target, const int height, const int vectors) {
    const int64_t k_size = c->k_size;
    const float *rows[NOX_TILE_ROWS], *line = c->room + column * k_size;
    UNROLLED for (int r = 0; r < height; r++) rows[r] = ends[r];
    for (target += column; panels; panels--, target += NOX_TILE_COLUMNS) {
        prefetch_some(&c->ahead);
        vector sums[NOX_TILE_ROWS][NOX_VECTORS];
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (vector){0};
        int64_t k = -k_size;
        /* With narrow vectors a line is so little work that counting would take a good part of the time. */
        if (NOX_LANES < 16 && height == NOX_TILE_ROWS)
            for (; k <= -4; k += 4, line += 4 * vectors * NOX_LANES) {
                __asm__("" : "+r"(k)); /* one index for all rows, and no pointer for each */
                UNROLLED for (int i = 0; i < 4; i++) add_line(sums, rows, k + i, line + i * vectors * NOX_LANES, height, vectors);
            }
        for (; k < 0; k++, line += vectors * NOX_LANES) add_line(sums, rows, k, line, height, vectors);

        /* Read afresh, or the compiler would work out every address before the loop and keep them on the stack. */
        __asm__("" : "+r"(c), "+r"(target));
        const int64_t width = c->width;
        if (c->resume)
            UNROLLED for (int r = 0; r < height; r++)
                UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += ((const vector *)(target + r * width))[v];
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < vectors; v++) ((vector *)(target + r * width))[v] = sums[r][v];
    }
}

#define DEFINE_PANELS(height, vectors) \
    static void panels_##height##_##vectors(nox_chunk *c, const float *const *ends, int64_t column, int64_t panels, float *target) { \
        multiply_panels(c, ends, column, panels, target, height, vectors); \
    }
#define MENTION_PANELS(height, vectors) panels_##height##_##vectors,
#if NOX_VECTORS == 4
#define EACH_WIDTH(F, height) F(height, 1) F(height, 2) F(height, 3) F(height, 4)
#else
#define EACH_WIDTH(F, height) F(height, 1) F(height, 2)
#endif
EACH_WIDTH(DEFINE_PANELS, 2) EACH_WIDTH(DEFINE_PANELS, 4) EACH_WIDTH(DEFINE_PANELS, 6)
static void (*const by_pairs_of_rows[][NOX_VECTORS])(nox_chunk *, const float *const *, int64_t, int64_t, float *) = {
    {EACH_WIDTH(MENTION_PANELS, 2)}, {EACH_WIDTH(MENTION_PANELS, 4)}, {EACH_WIDTH(MENTION_PANELS, 6)}};

NOX_INLINE quartet_of_sums sums_of_lanes(const vector *four) {
    const vector even = ZIP_QUARTETS(four[0], four[2], 0) + ZIP_QUARTETS(four[0], four[2], 2);
    const vector odd = ZIP_QUARTETS(four[1], four[3], 0) + ZIP_QUARTETS(four[1], four[3], 2);
    const vector all = ZIP_QUARTETS(even, odd, 0) + ZIP_QUARTETS(even, odd, 2);
    quartet_of_sums total = {all[0], all[1], all[2], all[3]};
    UNROLLED for (int i = 4; i < NOX_LANES; i += 4) total += (quartet_of_sums){all[i], all[i + 1], all[i + 2], all[i + 3]};
    return total;
}

/* What the dot products of a chunk have in common. Each column skips `gap` floats after each `run`. */
typedef struct {
    const float *rows[DOT_ROWS], *columns[DOT_COLUMNS];
    int64_t k_size, run, gap; /* `k_size` is whole vectors, and not 0 */
} dots;

NOX_INLINE void multiply_lanes(const dots *d, quartet_of_sums *totals, const int height) {
    const dots own = *d;
    vector sums[DOT_ROWS][DOT_COLUMNS];
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int i = 0; i < DOT_COLUMNS; i++) sums[r][i] = (vector){0};
    int64_t k = 0, at = 0;
    do { /* in loops that might not run, gcc keeps sums on the stack */
        const int64_t end = nox_min(k + own.run, own.k_size);
        UNROLLED for (int i = 0; i < DOT_COLUMNS; i++) __builtin_prefetch((const void *)((uintptr_t)(own.columns[i] + at) + DOT_AHEAD_BYTES));
        do {
            vector elements[DOT_ROWS];
            UNROLLED for (int r = 0; r < height; r++) elements[r] = *(const vector *)(own.rows[r] + k);
            UNROLLED for (int i = 0; i < DOT_COLUMNS; i++)
                UNROLLED for (int r = 0; r < height; r++) sums[r][i] = plus_product(sums[r][i], elements[r], *(const vector *)(own.columns[i] + at));
            k += NOX_LANES, at += NOX_LANES;
        } while (k < end);
        at += own.gap;
    } while (k < own.k_size);
    UNROLLED for (int r = 0; r < height; r++) totals[r] = sums_of_lanes(sums[r]);
}

static NOX_ONCE void lanes_of_one(const dots *d, quartet_of_sums *totals) { multiply_lanes(d, totals, 1); }
static NOX_ONCE void lanes_of_two(const dots *d, quartet_of_sums *totals) { multiply_lanes(d, totals, 2); }

/* The dot products of the rows with the columns, where those lie. */
static void multiply_dots(const nox_chunk *c, const float *const *rows, int64_t height, float *sums) {
    const nox_weights *const w = c->weights;
    const float *const source = w->quantised ? c->room : corner(w, c->first, c->begin);
    dots d = {.k_size = c->k_size - c->k_size % NOX_LANES, .run = w->run, .gap = (w->quantised ? w->run * c->columns : w->run_stride) - w->run};
    const int64_t skipped = d.k_size / d.run * d.gap;
    for (int64_t n = 0; n < c->columns; n += DOT_COLUMNS) {
        UNROLLED for (int i = 0; i < DOT_COLUMNS; i++) d.columns[i] = source + nox_min(n + i, c->columns - 1) * w->stride;
        for (int64_t top = 0; top < height; top += DOT_ROWS) {
            const int64_t count = nox_min(DOT_ROWS, height - top);
            quartet_of_sums totals[DOT_ROWS] = {{0}};
            UNROLLED for (int r = 0; r < DOT_ROWS; r++) d.rows[r] = rows[top + nox_min(r, count - 1)] + c->first;
            if (d.k_size) (count == 1 ? lanes_of_one : lanes_of_two)(&d, totals);
            for (int64_t r = 0; r < count; r++) {
                quartet_of_sums *const place = (quartet_of_sums *)(sums + (top + r) * c->width + n);
                for (int64_t k = d.k_size, at = k + skipped; k < c->k_size; k++, at++)
                    totals[r] += (quartet_of_sums){d.columns[0][at], d.columns[1][at], d.columns[2][at], d.columns[3][at]} * d.rows[r][k];
                if (c->resume) totals[r] += *place;
                *place = totals[r];
            }
        }
    }
}

void nox_multiply_chunk(nox_chunk *c, const float *const *rows, int64_t height, float *sums) {
    if (takes_dots(c)) {
        multiply_dots(c, rows, height, sums);
        return;
    }
    const float *ends[NOX_TILE_ROWS];
    UNROLLED for (int r = 0; r < NOX_TILE_ROWS; r++) ends[r] = rows[nox_min(r, height - 1)] + c->first + c->k_size;
    const int64_t vectors = nox_ceil_div(c->columns, NOX_LANES), whole = vectors / NOX_VECTORS, pairs = (height - 1) / 2;
    if (whole) by_pairs_of_rows[pairs][NOX_VECTORS - 1](c, ends, 0, whole, sums);
    if (vectors % NOX_VECTORS) by_pairs_of_rows[pairs][vectors % NOX_VECTORS - 1](c, ends, whole * NOX_TILE_COLUMNS, 1, sums);
}
