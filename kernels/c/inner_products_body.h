/* The definitions behind inner_products.h. */

#define PAIRED_HEIGHT (NOX_VECTORS == 4 ? 5 : 4) /* two lines of weights, two elements and two sums take registers too */
#define MOST_SQUARED_CONTRAST 64.0f

typedef float sixteen __attribute__((vector_size(64), aligned(4), may_alias));

NOX_INLINE float total_of_sixteen(const sixteen *v) {
    typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
    const four *const parts = (const four *)v, sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* Copies the taps of one row together, and fills up its last sixteen with zeros. */
NOX_INLINE void join_taps(const float *const *pointers, int64_t count, int64_t taps, int64_t length, float *target) {
    *(sixteen *)(target + taps * length / 16 * 16) = (sixteen){0};
    for (int64_t tap = 0; tap < taps; tap++, target += length) {
        const float *const source = pointers[tap * count];
        if (length < 16) {
            __builtin_memcpy(target, source, length * sizeof(float));
            continue;
        }
        for (int64_t k = 0; k + 16 < length; k += 16) *(sixteen *)(target + k) = *(const sixteen *)(source + k);
        *(sixteen *)(target + length - 16) = *(const sixteen *)(source + length - 16);
    }
}

/* The power of two that takes a row to the size of the weights, or 0 if the row must be summed directly.
 * The error follows the norm of the whole row, so much of that must lie in many elements that meet weights of the usual size. */
NOX_INLINE float scale_of_row(const float *row, int64_t k_size, const float *sizes) {
    sixteen squares = {0}, counted = {0};
    for (int64_t k = 0; k < k_size; k += 16) {
        const sixteen x = *(const sixteen *)(row + k), square = x * x;
        squares += square, counted += square * *(const sixteen *)(sizes + 16 + k);
    }
    const float total = total_of_sixteen(&squares), least = total * (1 / (16 * MOST_SQUARED_CONTRAST));
    const sixteen reach = __builtin_convertvector(counted >= least, sixteen); /* -1 or 0 */
    if (!(total > 0x1p-80f && total < 0x1p80f) || total_of_sixteen(&reach) > -8) return 0;
    const int32_t exponent = ((int32_t)nox_bits((float)k_size) - (int32_t)nox_bits(total) + (1 << 23)) >> 24;
    return sizes[0] * nox_float((uint32_t)(127 + exponent) << 23);
}

#define FROM_ONE 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16
#ifdef __clang__
#define ONE_ON(a, b) __builtin_shufflevector(a, b, FROM_ONE)
#else
typedef int32_t sixteen_picks __attribute__((vector_size(64)));
#define ONE_ON(a, b) __builtin_shuffle(a, b, (sixteen_picks){FROM_ONE})
#endif

#define SIGNS 1, 0, 0, -1, 0, 0
static const float pair_signs[48] NOX_ALIGNED = {SIGNS, SIGNS, SIGNS, SIGNS, SIGNS, SIGNS, SIGNS, SIGNS};

/* Scales a row into its place in each chunk, and returns the sum over its pairs. */
NOX_INLINE float pack_row(const float *row, int64_t k_size, float scale, float *target, int64_t chunk_stride) {
    sixteen products = {0}, x = *(const sixteen *)row * scale;
    for (int64_t k = 0; k < k_size; target += chunk_stride)
        UNROLLED for (int at = 0; at < NOX_PAIRED_LINES; at += 16) {
            sixteen next = {0};
            if ((k += 16) < k_size) next = *(const sixteen *)(row + k) * scale;
            const sixteen neighbours = ONE_ON(x, next);
            products += x * neighbours * *(const sixteen *)(pair_signs + at % 48);
            *(sixteen *)(target + at) = x, x = next;
        }
    float product = total_of_sixteen(&products);
    for (int64_t k = k_size - k_size % NOX_PAIR_GROUP; k + 1 < k_size; k += 3)
        product -= pair_signs[k % NOX_PAIR_GROUP] * (row[k] * scale) * (row[k + 1] * scale);
    return product;
}

void nox_pair_rows(nox_paired_rows *rows, const float *const *pointers, int64_t count, int64_t taps, int64_t length, const float *sizes) {
    const int64_t k_size = taps * length, chunk_stride = (count + PAIRED_HEIGHT) * NOX_PAIRED_LINES;
    int64_t front = 0, back = count;
    for (int64_t r = 0; r < count; r++) {
        const float *row = pointers[r];
        if (taps > 1 || k_size % 16) join_taps(pointers + r, count, taps, length, rows->joined), row = rows->joined;
        const float scale = scale_of_row(row, k_size, sizes);
        rows->places[r] = (int32_t)(scale ? front : --back);
        if (!scale) continue;
        rows->products[front] = pack_row(row, k_size, scale, rows->packed + front * NOX_PAIRED_LINES, chunk_stride);
        rows->scales[front++] = 1 / scale;
    }
    rows->paired = front;
    for (int64_t r = 0; r < count && front < count; r++)
        for (int64_t tap = 0; tap < taps && rows->places[r] >= front; tap++)
            rows->others[tap * (count - front) + rows->places[r] - front] = pointers[tap * count + r];
    for (int64_t r = front; r < nox_ceil_div(front, PAIRED_HEIGHT) * (PAIRED_HEIGHT - 1); r++) { /* the last tile reaches so far */
        for (int64_t k = 0; k < k_size; k += NOX_PAIRED_LINES)
            __builtin_memset(rows->packed + k / NOX_PAIRED_LINES * chunk_stride + r * NOX_PAIRED_LINES, 0, sizeof(float[NOX_PAIRED_LINES]));
        rows->products[r] = rows->scales[r] = 0;
    }
}

typedef struct {
    const float *rows, *lines, *table, *products, *scales;
    float *sums;
    int64_t k_size;
    bool is_first, is_last;
    const char *ahead;
    int64_t ahead_step; /* twice in each group of lines */
} paired_tile;

/* The order is fixed, because the compiler's own needs more registers than there are. */
#if defined(__FMA__) && NOX_LANES >= 8
#define FIXED_ORDER(name, instruction, constraint) \
    NOX_INLINE vector name(NOX_UNUSED vector result, vector a, vector b) { \
        __asm__ volatile(instruction " %2, %1, %0" : constraint(result) : "v"(a), "v"(b)); \
        return result; \
    }
FIXED_ORDER(sum_of, "vaddps", "=v") FIXED_ORDER(difference_of, "vsubps", "=v") FIXED_ORDER(with_product, "vfmadd231ps", "+v")
FIXED_ORDER(less_product, "vfnmadd231ps", "+v")
#else
#define sum_of(unused, a, b) ((a) + (b))
#define difference_of(unused, a, b) ((a) - (b))
#define with_product(sum, a, b) ((sum) + (a) * (b))
#define less_product(sum, a, b) ((sum) - (a) * (b))
#endif

NOX_INLINE void add_unpaired(vector (*sums)[NOX_VECTORS], const float *column, const vector *line, const int height, const int vectors) {
    vector y[NOX_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) y[v] = line[v];
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = with_product(sums[r][v], in_each_lane(column[r * NOX_PAIRED_LINES]), y[v]);
}

NOX_INLINE void add_pair(vector (*sums)[NOX_VECTORS], const float *column, const vector *line, const bool is_negated, const int height,
                         const int vectors) {
    vector y0[NOX_VECTORS], y1[NOX_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) y0[v] = line[v], y1[v] = line[vectors + v];
    UNROLLED for (int r = 0; r < height; r++) {
        const vector x0 = in_each_lane(column[r * NOX_PAIRED_LINES]), x1 = in_each_lane(column[r * NOX_PAIRED_LINES + 1]);
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[r][v] = is_negated ? less_product(sums[r][v], difference_of(x0, x0, y1[v]), difference_of(x1, x1, y0[v]))
                                    : with_product(sums[r][v], sum_of(x0, x0, y1[v]), sum_of(x1, x1, y0[v]));
    }
}

NOX_INLINE void multiply_paired_tile(const paired_tile *t, const int height, const int vectors) {
    const int64_t ahead_step = t->ahead_step;
    vector sums[PAIRED_HEIGHT][NOX_VECTORS];
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (vector){0};
    const float *column = t->rows, *const end = column + t->k_size;
    const vector *line = (const vector *)t->lines;
    const char *ahead = t->ahead;
#pragma GCC unroll 1
    for (; end - column >= NOX_PAIR_GROUP; column += NOX_PAIR_GROUP, line += NOX_PAIR_GROUP * vectors, ahead += 2 * ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        add_pair(sums, column, line, false, height, vectors), add_unpaired(sums, column + 2, line + 2 * vectors, height, vectors);
        __builtin_prefetch(ahead + ahead_step, 0, 2);
        add_pair(sums, column + 3, line + 3 * vectors, true, height, vectors), add_unpaired(sums, column + 5, line + 5 * vectors, height, vectors);
    }
#pragma GCC unroll 1
    for (; column < end; column++, line += vectors) add_unpaired(sums, column, line, height, vectors);

    __asm__("" : "+r"(t)); /* as in tiling.h */
    vector *const target = (vector *)t->sums;
    const vector *const products = (const vector *)t->table, *const scales = products + vectors;
#define EACH_SUM UNROLLED for (int r = 0; r < height; r++) UNROLLED for (int v = 0; v < vectors; v++)
    if (t->is_first) {
        EACH_SUM sums[r][v] -= products[v] + t->products[r];
    } else {
        EACH_SUM sums[r][v] += target[r * vectors + v];
    }
    if (t->is_last) {
        EACH_SUM sums[r][v] *= scales[v] * t->scales[r];
    }
    EACH_SUM target[r * vectors + v] = sums[r][v];
}

#define PAIRED_TILES(name, vectors) \
    static void low_##name(const paired_tile *t) { multiply_paired_tile(t, PAIRED_HEIGHT - 1, vectors); } \
    static void high_##name(const paired_tile *t) { multiply_paired_tile(t, PAIRED_HEIGHT, vectors); } \
    static void (*const name[])(const paired_tile *) = {low_##name, high_##name};
PAIRED_TILES(wide_pairs, NOX_VECTORS)
PAIRED_TILES(narrow_pairs, NOX_VECTORS - 1)

/* Some lines of the panel as floats, with each column at the common size. */
NOX_INLINE const float *even_lines(const nox_matmul *p, const float *table, int64_t first, int64_t count, float *room) {
    const int64_t width = p->width;
    if (p->quantised) p->decode(p, first, count, room);
    const float *const lines = p->quantised ? room : p->panel + first * width;
    if (table[2 * width] != NOX_PAIRED_SCALED) return lines;
    vector inverses[NOX_VECTORS];
    for (int v = 0; v * NOX_LANES < width; v++) {
        const vector scales = ((const vector *)(table + width))[v];
        inverses[v] = (vector)((integers)(1 / scales) & (scales != 0));
    }
    for (int64_t at = 0; at < count * width; at += width)
        UNROLLED for (int v = 0; v < NOX_VECTORS; v++)
            if (v * NOX_LANES < width) ((vector *)(room + at))[v] = ((const vector *)(lines + at))[v] * inverses[v];
    return room;
}

/* A chunk of the panel stays in the first cache, and the rows' part of it lies in one piece. */
static void multiply_paired_rows(const nox_matmul *p, const nox_paired_rows *rows, const float *table, float *room) {
    const int64_t width = p->width, k_size = p->taps * p->k_size, item_bytes = p->quantised ? 2 : 4;
    const int64_t count = nox_ceil_div(rows->paired, PAIRED_HEIGHT), high_tiles = rows->paired - count * (PAIRED_HEIGHT - 1);
    const char *const stored = p->quantised ? (const char *)p->quantised->words : (const char *)p->panel;
    paired_tile t = {.table = table, .ahead_step = nox_min(64, nox_ceil_div(NOX_PAIR_GROUP * width * item_bytes, 2 * count))};
    for (int64_t first = 0; first < k_size; first += NOX_PAIRED_LINES) {
        t.k_size = nox_min(NOX_PAIRED_LINES, k_size - first), t.is_first = first == 0, t.is_last = first + t.k_size == k_size;
        t.lines = even_lines(p, table, first, t.k_size, room);
        t.ahead = stored + (first + t.k_size) * width * item_bytes; /* between them the tiles fetch the next chunk */
        for (int64_t i = 0, row = 0; i < count; row += PAIRED_HEIGHT - (i++ >= high_tiles)) {
            t.rows = rows->packed + first * (p->row_count + PAIRED_HEIGHT) + row * NOX_PAIRED_LINES, t.sums = p->sums + row * width;
            t.products = rows->products + row, t.scales = rows->scales + row;
            (width == NOX_TILE_COLUMNS ? wide_pairs : narrow_pairs)[i < high_tiles](&t);
            t.ahead += 2 * t.ahead_step * (t.k_size / NOX_PAIR_GROUP);
        }
    }
}

bool nox_multiply_paired(const nox_matmul *p, const nox_paired_rows *rows, const float *table, float *room) {
    if (table[2 * p->width] == NOX_UNPAIRED || rows->paired == 0) return false;
    multiply_paired_rows(p, rows, table, room);
    nox_matmul rest = *p;
    rest.rows = rows->others, rest.row_count -= rows->paired, rest.sums += rows->paired * p->width;
    if (rest.row_count) nox_multiply(&rest);
    return true;
}
