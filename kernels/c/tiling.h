/* Cuts a matmul of floats or of integers into chunks, and those into register tiles. */

/* How much of a panel is used by every tile of a block before the next part is: it stays in the first cache. */
#define CHUNK_FLOATS 8192

/* A float sum loses digits with each term. So each chunk is summed from zero and then added to the earlier ones, and in
 * a long sum those move into a double after each NOX_LONG_SUM terms. */
#define CHUNK_LINES 512

typedef struct {
    const nox_matmul *matmul;
    const float *const *rows;
    int64_t taps, first, k_size;
    const float *panel;
    float *sums;
    bool resume;
    const char *ahead; /* the next address to prefetch, and how far it moves for each k */
    int64_t ahead_step;
} tile;

typedef void tile_function(const tile *t);

/* Adds one row's element times a vector of weights to their sums. It may do so in several parts, which are called in turn. */
typedef vector add_function(vector sums, vector weights, const float *element, int part);

NOX_INLINE void multiply_line(vector (*sums)[NOX_VECTORS], const float *const *rows, int64_t k, const float *line,
                              const int height, const int vectors, add_function *add, const int parts) {
    UNROLLED for (int part = 0; part < parts; part++) {
        vector weights[NOX_VECTORS];
        /* Load again for each part: there are no registers to keep anything in. */
        if (parts > 1) __asm__ volatile("" : "+r"(k), "+r"(line));
        UNROLLED for (int v = 0; v < vectors; v++) weights[v] = ((const vector *)line)[v];
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = add(sums[r][v], weights[v], rows[r] + k, part);
    }
}

NOX_INLINE void multiply_tile(const tile *t, const int height, const int vectors, add_function *add, const int parts, const bool is_float) {
    const int64_t width = t->matmul->width, step = t->matmul->step, ahead_step = t->ahead_step;
    vector sums[NOX_TILE_ROWS][NOX_VECTORS];
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (vector){0};

    const float *line = t->panel;
    const char *ahead = t->ahead;
    for (int64_t tap = 0; tap < t->taps; tap++) {
        const float *rows[NOX_TILE_ROWS];
        UNROLLED for (int r = 0; r < height; r++) rows[r] = t->rows[tap * t->matmul->row_count + r];
        int64_t k = t->first * step, left = t->k_size;
        /* Counting and prefetching take a good part of a line's time, so the usual tiles do them once in four lines. */
        const bool is_usual = NOX_LANES < 16 ? vectors == NOX_VECTORS : height == NOX_TILE_ROWS && (vectors <= 2 || ahead_step <= 32);
        if (is_usual && parts == 1 && step == 1 && width == vectors * NOX_LANES)
            for (; left >= 4; left -= 4, k += 4, line += 4 * vectors * NOX_LANES, ahead += 4 * ahead_step) {
                __builtin_prefetch(ahead, 0, 2), __builtin_prefetch(ahead + 2 * ahead_step, 0, 2);
                __asm__("" : "+r"(k)); /* one index for all rows, and no pointer for each */
                UNROLLED for (int i = 0; i < 4; i++) multiply_line(sums, rows, k + i, line + i * vectors * NOX_LANES, height, vectors, add, parts);
            }
        for (; left; left--, k += step, line += width, ahead += ahead_step) {
            __builtin_prefetch(ahead, 0, 2);
            if (vectors > 2) __builtin_prefetch(ahead + ahead_step / 2, 0, 2);
            multiply_line(sums, rows, k, line, height, vectors, add, parts);
        }
    }

    /* Read afresh, or the compiler would work out every address before the loop and keep them on the stack. */
    __asm__("" : "+r"(t));
    float *target = t->sums;
    const int64_t target_width = t->matmul->width;
    if (t->resume) {
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < vectors; v++) {
                const vector earlier = ((const vector *)(target + r * target_width))[v];
                if (is_float) sums[r][v] += earlier;
                else sums[r][v] = (vector)((integers)sums[r][v] + (integers)earlier);
            }
    }
    UNROLLED for (int r = 0; r < height; r++, target += target_width)
        UNROLLED for (int v = 0; v < vectors; v++) ((vector *)target)[v] = sums[r][v];
}

#define EACH_HEIGHT(F, ...) F(1, __VA_ARGS__) F(2, __VA_ARGS__) F(3, __VA_ARGS__) F(4, __VA_ARGS__) F(5, __VA_ARGS__) F(6, __VA_ARGS__)
#if NOX_VECTORS == 4
#define EACH_SHAPE(F, ...) \
    EACH_HEIGHT(F, 1, __VA_ARGS__) EACH_HEIGHT(F, 2, __VA_ARGS__) EACH_HEIGHT(F, 3, __VA_ARGS__) EACH_HEIGHT(F, 4, __VA_ARGS__)
#else
#define EACH_SHAPE(F, ...) EACH_HEIGHT(F, 1, __VA_ARGS__) EACH_HEIGHT(F, 2, __VA_ARGS__)
#endif
#define DEFINE(height, vectors, kind, parts, is_float) \
    static void kind##_##height##_##vectors(const tile *t) { multiply_tile(t, height, vectors, add_##kind, parts, is_float); }
#define MENTION(height, vectors, kind) kind##_##height##_##vectors,
/* From the function add_<kind>, makes the table <kind>_tiles. */
#define DEFINE_TILES(kind, parts, is_float) \
    EACH_SHAPE(DEFINE, kind, parts, is_float) static tile_function *const kind##_tiles[] = {EACH_SHAPE(MENTION, kind)};

/* Every tile, over `taps` taps from `first_tap` and `k_size` steps from `first`. */
static void multiply_chunk(const nox_matmul *p, tile_function *const *tiles, int64_t first_tap, int64_t taps, int64_t first,
                           int64_t k_size, bool resume) {
    if (p->quantised) p->decode(p, first_tap * p->k_size + first, taps * k_size, p->quantised->decoded);
    const float *const panel = p->quantised ? p->quantised->decoded : p->panel + (first_tap * p->k_size + first) * p->width;
    const int64_t count = nox_ceil_div(p->row_count, NOX_TILE_ROWS), passes = nox_ceil_div(p->columns, NOX_TILE_COLUMNS);
    /* Between them the tiles fetch the chunk that comes next. */
    tile t = {.matmul = p, .taps = taps, .first = first, .k_size = k_size, .resume = resume,
              .ahead = (const char *)(p->prefetch ? panel + taps * k_size * p->width : panel),
              .ahead_step = p->prefetch ? nox_min(p->width > 2 * NOX_LANES ? 128 : 64, nox_ceil_div(p->width * 4, count * passes)) : 0};
    if (p->ahead_bytes) { /* or the chunk's part of what the caller names */
        const int64_t lines = nox_max(p->taps * p->k_size, 1);
        t.ahead = (const char *)((uintptr_t)p->ahead + (uintptr_t)(p->ahead_bytes * (first_tap * p->k_size + first) / lines));
        t.ahead_step = nox_min(p->width > 2 * NOX_LANES ? 128 : 32, nox_ceil_div(p->ahead_bytes, lines * count * passes));
    }
    for (int64_t column = 0; column < p->columns; column += NOX_TILE_COLUMNS) {
        const int64_t vectors = nox_min(NOX_VECTORS, nox_ceil_div(p->columns - column, NOX_LANES));
        for (int64_t i = 0, row = 0; i < count; i++) {
            /* The last two tiles share what is left, because a flat tile is bound by latency. */
            const int64_t left = p->row_count - row, height = i == count - 2 ? (left + 1) / 2 : nox_min(left, NOX_TILE_ROWS);
            t.rows = p->rows + first_tap * p->row_count + row;
            t.panel = panel + column;
            t.sums = p->sums + row * p->width + column;
            tiles[(vectors - 1) * NOX_TILE_ROWS + height - 1](&t);
            t.ahead += t.ahead_step * taps * k_size;
            row += height;
        }
    }
}

static void multiply(const nox_matmul *p, tile_function *const *tiles, bool is_float) {
    const int64_t lines = p->taps * p->k_size, fitting = (p->quantised ? NOX_DECODED_FLOATS : CHUNK_FLOATS) / p->width;
    const int64_t most = is_float ? nox_min(fitting, CHUNK_LINES) : fitting;
    const bool is_long = p->totals && lines > NOX_LONG_SUM;
    if (lines <= most) {
        multiply_chunk(p, tiles, 0, p->taps, 0, p->k_size, p->resume);
        return;
    }
    /* A chunk is several whole taps, or a part of one. */
    const int64_t taps = p->k_size <= most ? nox_ceil_div(p->taps, nox_ceil_div(p->taps, most / p->k_size)) : 1;
    const int64_t k_size = p->quantised ? most : nox_ceil_div(p->k_size, nox_ceil_div(p->k_size, most));
    int64_t done = 0, in_totals = 0; /* lines */
    for (int64_t tap = 0; tap < p->taps; tap += taps)
        for (int64_t k = 0; k < p->k_size; k += k_size) {
            const int64_t own_taps = nox_min(taps, p->taps - tap), own_k = nox_min(k_size, p->k_size - k);
            multiply_chunk(p, tiles, tap, own_taps, k, own_k, p->resume || done > in_totals);
            done += own_taps * own_k;
            if (is_long && (done - in_totals >= NOX_LONG_SUM || done == lines))
                nox_add_to_totals(p->sums, p->totals, p->row_count, p->width, p->columns, in_totals > 0), in_totals = done;
        }
}
