/* The definitions behind attention.h. They follow tile_body.h. */

void nox_multiply_keys(const float *query, const float *const *keys, const float *const *values, int64_t count, int64_t head_dim,
                       int64_t value_dim, float *scores) {
    const int64_t whole = head_dim - head_dim % NOX_LANES;
    for (int64_t first = 0; first < count; first += NOX_LANES) {
        vector sums[NOX_LANES];
        for (int r = 0; r < NOX_LANES; r++) {
            vector sum = {0};
            if (first + r < count) {
                const float *const key = keys[first + r];
                for (int64_t d = 0; d < whole; d += NOX_LANES) sum += *(const vector *)(query + d) * *(const vector *)(key + d);
                nox_prefetch(values[first + r], value_dim * sizeof(float));
            }
            sums[r] = sum;
        }
        /* As in a transpose, but the halves are added, which leaves the total of each key in a lane of its own. */
#pragma GCC unroll 4
        for (int half = NOX_LANES / 2; half; half /= 2)
#pragma GCC unroll 8
            for (int r = 0; r < half; r++) sums[r] = ZIP(sums[r], sums[r + half], 0) + ZIP(sums[r], sums[r + half], NOX_LANES / 2);
        *(vector *)(scores + first) = sums[0];
    }
    for (int64_t d = whole; d < head_dim; d++)
        for (int64_t i = 0; i < count; i++) scores[i] += query[d] * keys[i][d];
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
    const float shift = top == -NOX_INF ? 0.0f : top, decay = nox_expf(*peak - shift);
    for (int64_t first = 0; first < padded; first += NOX_LANES)
#pragma omp simd
        for (int lane = 0; lane < NOX_LANES; lane++) sums[lane] += scores[first + lane] = nox_expf(scores[first + lane] - shift);
    float sum = 0;
    for (int lane = 0; lane < NOX_LANES; lane++) sum += sums[lane];
    *peak = top, *total = *total * decay + sum;
    return decay;
}

NOX_INLINE void multiply_columns(const float *weights, const float *const *values, int64_t count, int64_t first, float decay,
                                 double *sums, const int vectors) {
    typedef double doubles __attribute__((vector_size(NOX_LANES * 8), aligned(8), may_alias));
    vector held[4] = {0};
    for (int64_t i = 0; i < count; i++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) held[v] += ((const vector *)(values[i] + first))[v] * weights[i];
    doubles *const totals = (doubles *)(sums + first);
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) totals[v] = totals[v] * (double)decay + __builtin_convertvector(held[v], doubles);
}

void nox_multiply_values(const float *weights, const float *const *values, int64_t count, int64_t head_dim, float decay, double *sums) {
    int64_t e = 0;
    for (; e + 4 * NOX_LANES <= head_dim; e += 4 * NOX_LANES) multiply_columns(weights, values, count, e, decay, sums, 4);
    for (; e + 2 * NOX_LANES <= head_dim; e += 2 * NOX_LANES) multiply_columns(weights, values, count, e, decay, sums, 2);
    for (; e + NOX_LANES <= head_dim; e += NOX_LANES) multiply_columns(weights, values, count, e, decay, sums, 1);
    if (e == head_dim) return;
    for (int64_t rest = e; rest < head_dim; rest++) sums[rest] *= decay;
    for (int64_t i = 0; i < count; i++)
        for (int64_t rest = e; rest < head_dim; rest++) sums[rest] += values[i][rest] * weights[i];
}
