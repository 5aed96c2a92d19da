/* The definitions behind attention.h. */

#define ROW_ITEM_BYTES(type) ((type) == NOX_FLOAT32 ? 4 : 2)
#define MOST_QUERIES (NOX_HAS_VECTORS ? 4 : 1) /* that meet a key while it is in a register */

/* These call an inline function with one more argument, as a constant. */
#define WITH_TYPE(type, f, ...) \
    ((type) == NOX_FLOAT32 ? f(__VA_ARGS__, NOX_FLOAT32) : (type) == NOX_FLOAT16 ? f(__VA_ARGS__, NOX_FLOAT16) : f(__VA_ARGS__, NOX_BFLOAT16))
#if NOX_HAS_VECTORS
#define WITH_HEIGHT(height, f, ...) \
    ((height) == 1 ? f(__VA_ARGS__, 1) : (height) == 2 ? f(__VA_ARGS__, 2) : (height) == 3 ? f(__VA_ARGS__, 3) : f(__VA_ARGS__, 4))
#else
#define WITH_HEIGHT(height, f, ...) ((void)(height), f(__VA_ARGS__, 1))
#endif

NOX_INLINE float row_item(const char *row, int64_t at, const nox_row_type type) {
    if (type == NOX_FLOAT32) return ((const float *)row)[at];
    return type == NOX_FLOAT16 ? nox_from_float16(((const uint16_t *)row)[at]) : nox_from_bfloat16(((const uint16_t *)row)[at]);
}

NOX_INLINE vector row_vector(const char *row, int64_t at, const nox_row_type type) {
    typedef uint16_t halves __attribute__((vector_size(NOX_LANES * 2), aligned(2), may_alias));
    if (type == NOX_FLOAT32) return *(const vector *)(row + 4 * at);
    const halves *const source = (const halves *)(row + 2 * at);
    vector result;
#if defined(__AVX2__) && defined(__F16C__) && NOX_LANES >= 8 /* gcc does not find these instructions */
    if (type == NOX_FLOAT16) __asm__("vcvtph2ps %1, %0" : "=v"(result) : "m"(*source));
    else __asm__("vpmovzxwd %1, %0\n\tvpslld $16, %0, %0" : "=v"(result) : "m"(*source));
#elif defined(__aarch64__)
    typedef __fp16 floats16 __attribute__((vector_size(NOX_LANES * 2), aligned(2), may_alias));
    if (type == NOX_FLOAT16) result = __builtin_convertvector(*(const floats16 *)source, vector);
    else result = (vector)(__builtin_convertvector(*source, unsigned_integers) << 16);
#else
    float lanes[NOX_LANES];
#pragma omp simd
    for (int lane = 0; lane < NOX_LANES; lane++) lanes[lane] = row_item((const char *)source, lane, type);
    result = *(const vector *)lanes;
#endif
    return result;
}

bool nox_are_moderate(nox_rows rows, nox_range range) {
    const uint32_t limit = nox_bits(0x1p40f);
    const uint16_t narrow_limit = rows.type == NOX_FLOAT16 ? 0x7c00 : limit >> 16;
    uint32_t found = 0; /* adding what a magnitude at the limit lacks carries it into the place of the sign */
    uint16_t narrow_found = 0;
    for (int64_t i = range.begin; i < range.end; i++) {
        const char *const row = nox_rows_from(rows, i).start;
        if (rows.type == NOX_FLOAT32)
#pragma omp simd reduction(|:found)
            for (int64_t d = 0; d < rows.width; d++) found |= (nox_bits(((const float *)row)[d]) & 0x7fffffffu) + (0x80000000u - limit);
        else
#pragma omp simd reduction(|:narrow_found)
            for (int64_t d = 0; d < rows.width; d++) narrow_found |= (uint16_t)((((const uint16_t *)row)[d] & 0x7fff) + (0x8000 - narrow_limit));
    }
    return !(found >> 31 | narrow_found >> 15);
}

NOX_INLINE void widen_rows(nox_rows rows, int64_t count, float *target, const nox_row_type type) {
    for (int64_t i = 0; i < count; i++, rows.start += rows.stride_bytes, target += rows.width) {
        nox_prefetch(rows.start + 8 * rows.stride_bytes, rows.width * ROW_ITEM_BYTES(type));
        int64_t d = 0;
        for (; d + NOX_LANES <= rows.width; d += NOX_LANES) *(vector *)(target + d) = row_vector(rows.start, d, type);
        for (; d < rows.width; d++) target[d] = row_item(rows.start, d, type);
    }
}

void nox_widen_rows(nox_rows rows, int64_t count, float *target) { WITH_TYPE(rows.type, widen_rows, rows, count, target); }

#define FOUR_LANES(F, half, first) F(first, half), F((first + 1), half), F((first + 2), half), F((first + 3), half)
#if NOX_LANES == 16
#define EACH_LANE(F, half) FOUR_LANES(F, half, 0), FOUR_LANES(F, half, 4), FOUR_LANES(F, half, 8), FOUR_LANES(F, half, 12)
#elif NOX_LANES == 8
#define EACH_LANE(F, half) FOUR_LANES(F, half, 0), FOUR_LANES(F, half, 4)
#else
#define EACH_LANE(F, half) FOUR_LANES(F, half, 0)
#endif
#define OWN_LANE(lane, half) (lane & half ? NOX_LANES + lane : lane)
#define OTHER_LANE(lane, half) OWN_LANE(lane, half) ^ half
/* Adds the lanes that lie `half` apart. The sums of `a` go where that bit of the lane is clear, and those of `b` elsewhere. */
#define FOLD(a, b, half) \
    (__builtin_shufflevector(a, b, EACH_LANE(OWN_LANE, half)) + __builtin_shufflevector(a, b, EACH_LANE(OTHER_LANE, half)))

/* The total of each of NOX_LANES vectors, in a lane of its own. */
NOX_INLINE vector totals_of(const vector *given) {
    vector sums[NOX_LANES / 2];
    UNROLLED for (int r = 0; r < NOX_LANES / 2; r++) sums[r] = FOLD(given[r], given[r + NOX_LANES / 2], NOX_LANES / 2);
#if NOX_LANES == 16
    for (int r = 0; r < 4; r++) sums[r] = FOLD(sums[r], sums[r + 4], 4);
#endif
#if NOX_LANES >= 8
    for (int r = 0; r < 2; r++) sums[r] = FOLD(sums[r], sums[r + 2], 2);
#endif
    return FOLD(sums[0], sums[1], 1);
}

NOX_INLINE vector add_product(vector sum, vector a, vector b) {
#if defined(__FMA__) && NOX_LANES >= 8 /* gcc would move the sums about, and run out of registers */
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

/* Adds the products of so many vectors of two keys, from the element `first` on. */
NOX_INLINE void multiply_pair(vector (*sums)[2], const float *const *queries, const char *const *pair, int64_t first, nox_rows next,
                              const nox_row_type type, const int height, const int vectors) {
    UNROLLED for (int d = 0; d < vectors * NOX_LANES; d += NOX_LANES) {
        const vector keys[] = {row_vector(pair[0], first + d, type), row_vector(pair[1], first + d, type)};
        if (d * ROW_ITEM_BYTES(type) % 64 == 0) {
            const char *const ahead = next.start + (first + d) * ROW_ITEM_BYTES(type);
            __builtin_prefetch(ahead, 0, 2), __builtin_prefetch(ahead + next.stride_bytes, 0, 2);
        }
        UNROLLED for (int q = 0; q < height; q++) {
            const vector query = *(const vector *)(queries[q] + first + d);
            sums[q][0] = add_product(sums[q][0], query, keys[0]), sums[q][1] = add_product(sums[q][1], query, keys[1]);
        }
    }
}

NOX_INLINE void multiply_keys(const float *const *given, nox_rows keys, int64_t count, float *scores, nox_rows next,
                              const nox_row_type type, const int height) {
    const float *queries[MOST_QUERIES];
    for (int q = 0; q < height; q++) queries[q] = given[q];
    for (int64_t first = 0; first < count; first += NOX_LANES) {
        vector products[MOST_QUERIES][NOX_LANES];
#pragma GCC unroll 1
        for (int lane = 0; lane < NOX_LANES; lane += 2, next = nox_rows_from(next, 2)) {
            const char *pair[2];
            for (int k = 0; k < 2; k++) pair[k] = keys.start, keys.start += first + lane + k + 1 < count ? keys.stride_bytes : 0;
            vector sums[MOST_QUERIES][2] = {{{0}}};
            int64_t d = 0;
            for (; NOX_HAS_VECTORS && d + 8 * NOX_LANES <= keys.width; d += 8 * NOX_LANES) multiply_pair(sums, queries, pair, d, next, type, height, 8);
            if (NOX_HAS_VECTORS && d + 4 * NOX_LANES <= keys.width) multiply_pair(sums, queries, pair, d, next, type, height, 4), d += 4 * NOX_LANES;
#pragma GCC unroll 1
            for (; d + NOX_LANES <= keys.width; d += NOX_LANES) multiply_pair(sums, queries, pair, d, next, type, height, 1);
            UNROLLED for (int q = 0; q < height; q++) products[q][lane] = sums[q][0], products[q][lane + 1] = sums[q][1];
        }
#pragma GCC unroll 1
        for (int q = 0; q < height; q++) *(vector *)(scores + q * NOX_KEY_BLOCK + first) = totals_of(products[q]);
    }
}

NOX_INLINE void multiply_typed_keys(const float *const *queries, int64_t height, nox_rows keys, int64_t count, float *scores,
                                    nox_rows next, const nox_row_type type) {
    WITH_HEIGHT(height, multiply_keys, queries, keys, count, scores, next, type);
}

void nox_multiply_keys(const float *const *queries, int64_t query_count, nox_rows keys, int64_t count, float *scores, nox_rows next) {
    for (int64_t q = 0; q < query_count; q += MOST_QUERIES)
        WITH_TYPE(keys.type, multiply_typed_keys, queries + q, query_count - q, keys, count, scores + q * NOX_KEY_BLOCK, next);
    for (int64_t d = keys.width - keys.width % NOX_LANES; d < keys.width; d++)
        for (int64_t i = 0; i < count; i++) {
            const float key = row_item(nox_rows_from(keys, i).start, d, keys.type);
            for (int64_t q = 0; q < query_count; q++) scores[q * NOX_KEY_BLOCK + i] += queries[q][d] * key;
        }
}

void nox_softmax_step(float *restrict scores, int64_t stride, int64_t keys, float *restrict peak, double *restrict total,
                      float *restrict decay) {
    float top[NOX_LANES], sum[NOX_LANES] = {0};
    __builtin_memcpy(top, peak, sizeof top);
    /* Four at a time, so that each comparison need not wait for the last. One that meets NaN may lose others, but the row is NaN. */
    for (int64_t key = 0; key < keys; key += 4) {
        const float *lines[4];
        UNROLLED for (int i = 0; i < 4; i++) lines[i] = scores + nox_min(key + i, keys - 1) * stride;
#pragma omp simd
        for (int lane = 0; lane < NOX_LANES; lane++) {
            const float first = nox_at_leastf(lines[0][lane], lines[1][lane]), second = nox_at_leastf(lines[2][lane], lines[3][lane]);
            top[lane] = nox_at_leastf(top[lane], nox_at_leastf(first, second));
        }
    }
#pragma omp simd
    for (int lane = 0; lane < NOX_LANES; lane++) {
        const float old = peak[lane];
        peak[lane] = top[lane];
        top[lane] = top[lane] == -NOX_INF ? 0.0f : top[lane]; /* a query that has seen nothing yet gets weights of 0 */
        decay[lane] = nox_softmax_weight(old - top[lane]);
    }
    for (int64_t key = 0; key < keys; key++)
#pragma omp simd
        for (int lane = 0; lane < NOX_LANES; lane++)
            sum[lane] += scores[key * stride + lane] = nox_softmax_weight(scores[key * stride + lane] - top[lane]);
#pragma omp simd
    for (int lane = 0; lane < NOX_LANES; lane++) total[lane] = total[lane] * decay[lane] + sum[lane];
}

float nox_softmax_row(float *restrict scores, int64_t count, float *restrict peak, double *restrict total) {
    const int64_t padded = nox_ceil_div(count, NOX_LANES) * NOX_LANES;
    for (int64_t i = count; i < padded; i++) scores[i] = -NOX_INF;
    float tops[NOX_LANES], sums[NOX_LANES] = {0}, top = *peak;
    for (int lane = 0; lane < NOX_LANES; lane++) tops[lane] = top;
    for (int64_t first = 0; first < padded; first += NOX_LANES)
#pragma omp simd
        for (int lane = 0; lane < NOX_LANES; lane++) tops[lane] = nox_at_leastf(tops[lane], scores[first + lane]);
    for (int lane = 0; lane < NOX_LANES; lane++) top = nox_at_leastf(top, tops[lane]);
    const float shift = top == -NOX_INF ? 0.0f : top, decay = nox_softmax_weight(*peak - shift);
    for (int64_t first = 0; first < padded; first += NOX_LANES)
#pragma omp simd
        for (int lane = 0; lane < NOX_LANES; lane++) sums[lane] += scores[first + lane] = nox_softmax_weight(scores[first + lane] - shift);
    float sum = 0;
    for (int lane = 0; lane < NOX_LANES; lane++) sum += sums[lane];
    *peak = top, *total = *total * decay + sum;
    return decay;
}

NOX_INLINE void multiply_columns(const float *weights, nox_rows values, int64_t count, int64_t first, float *products, nox_rows next,
                                 const nox_row_type type, const int height, const int vectors) {
    vector sums[MOST_QUERIES][4] = {{{0}}};
    const char *row = values.start + first * ROW_ITEM_BYTES(type), *ahead = next.start + first * ROW_ITEM_BYTES(type);
    for (int64_t i = 0; i < count; i++, row += values.stride_bytes, ahead += next.stride_bytes)
        UNROLLED for (int v = 0; v < vectors; v++) {
            if (v * NOX_LANES * ROW_ITEM_BYTES(type) % 64 == 0) __builtin_prefetch(ahead + v * NOX_LANES * ROW_ITEM_BYTES(type), 0, 2);
            const vector value = row_vector(row, v * NOX_LANES, type);
            UNROLLED for (int q = 0; q < height; q++) sums[q][v] = add_product(sums[q][v], value, weights[q * NOX_KEY_BLOCK + i] - (vector){0});
        }
    UNROLLED for (int q = 0; q < height; q++)
        UNROLLED for (int v = 0; v < vectors; v++) ((vector *)(products + q * values.width + first))[v] = sums[q][v];
}

NOX_INLINE void multiply_values(const float *weights, nox_rows values, int64_t count, float *products, nox_rows next,
                                const nox_row_type type, const int height) {
    const int vectors = !NOX_HAS_VECTORS ? 1 : height == 4 && NOX_VECTORS == 2 ? 2 : 4;
    int64_t e = 0;
    for (; e + vectors * NOX_LANES <= values.width; e += vectors * NOX_LANES)
        multiply_columns(weights, values, count, e, products, next, type, height, vectors);
    for (; e + NOX_LANES <= values.width; e += NOX_LANES) multiply_columns(weights, values, count, e, products, next, type, height, 1);
}

NOX_INLINE void multiply_typed_values(const float *weights, int64_t height, nox_rows values, int64_t count, float *products,
                                      nox_rows next, const nox_row_type type) {
    WITH_HEIGHT(height, multiply_values, weights, values, count, products, next, type);
}

void nox_multiply_values(const float *weights, int64_t query_count, nox_rows values, int64_t count, const float *decay, double *sums,
                         nox_rows next) {
    const int64_t width = values.width;
    float products[MOST_QUERIES * NOX_MOST_HEAD_DIM] NOX_ALIGNED;
    for (int64_t q = 0; q < query_count; q++, weights += NOX_KEY_BLOCK, sums += width) {
        if (q % MOST_QUERIES == 0) WITH_TYPE(values.type, multiply_typed_values, weights, query_count - q, values, count, products, next);
        float *const own = products + q % MOST_QUERIES * width;
        for (int64_t e = width - width % NOX_LANES; e < width; e++) {
            own[e] = 0;
            for (int64_t i = 0; i < count; i++) own[e] += row_item(nox_rows_from(values, i).start, e, values.type) * weights[i];
        }
#pragma omp simd
        for (int64_t e = 0; e < width; e++) sums[e] = sums[e] * decay[q] + own[e];
    }
}

float nox_merge_parts(const float *restrict partials, int64_t parts, int64_t width, float *restrict sums) {
    float top = -NOX_INF, total = 0;
    for (int64_t part = 0; part < parts; part++) top = nox_at_leastf(top, partials[part * (width + 2) + width + 1]);
    __builtin_memset(sums, 0, width * sizeof(float));
    for (int64_t part = 0; part < parts; part++, partials += width + 2) {
        const float weight = nox_softmax_weight(partials[width + 1] - (top == -NOX_INF ? 0.0f : top));
        total += partials[width] * weight;
#pragma omp simd
        for (int64_t e = 0; e < width; e++) sums[e] += partials[e] * weight;
    }
    return total;
}
