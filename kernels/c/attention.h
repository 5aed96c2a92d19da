/* Attention for one query at a time, whose keys and values are reached through pointers and may lie far apart. */

/* scores[i] = query . keys[i]. The values are only prefetched. `scores` has room for a whole number of vectors. */
NOX_KERNEL void nox_multiply_keys(const float *query, const float *const *keys, const float *const *values, int64_t count,
                                  int64_t head_dim, int64_t value_dim, float *scores);

/* `nox_softmax_step` for one query, whose scores lie side by side as `nox_multiply_keys` left them. Returns the decay. */
NOX_KERNEL float nox_softmax_row(float *scores, int64_t count, float *peak, double *total);

/* sums = sums * decay + the sum over i of weights[i] * values[i] */
NOX_KERNEL void nox_multiply_values(const float *weights, const float *const *values, int64_t count, int64_t head_dim, float decay,
                                    double *sums);

NOX_INLINE bool nox_all_finite(const float *row, int64_t count) {
    int found = 0;
#pragma omp simd reduction(|:found)
    for (int64_t i = 0; i < count; i++) found |= !(__builtin_fabsf(row[i]) < NOX_INF);
    return !found;
}
