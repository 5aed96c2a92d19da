/* The parts of attention. Keys and values are read where they lie, in any of three types. */

typedef enum { NOX_FLOAT32, NOX_FLOAT16, NOX_BFLOAT16 } nox_row_type;

/* Evenly spaced rows of `width` elements. */
typedef struct {
    const char *start;
    int64_t stride_bytes, width;
    nox_row_type type;
} nox_rows;

NOX_INLINE nox_rows nox_rows_from(nox_rows rows, int64_t first) {
    rows.start += first * rows.stride_bytes;
    return rows;
}

/* Into how many parts to cut the keys of each group of heads. It does not depend on the threads, so no result does.
 * Each part has a fixed cost, so their number grows with the root of the keys: there are two from `least_keys` on. */
NOX_INLINE int64_t nox_key_parts(int64_t groups, int64_t keys, int64_t least_keys, int64_t most_parts, int64_t most_tasks) {
    int64_t parts = 1;
    while (2 * parts <= most_parts && 2 * parts * groups <= most_tasks && parts * parts * least_keys <= keys) parts *= 2;
    return parts;
}

/* The length of about equal blocks, each of which can so prefetch the whole next one. */
NOX_INLINE int64_t nox_key_step(nox_range keys) {
    const int64_t vectors = nox_ceil_div(keys.end - keys.begin, NOX_LANES);
    return nox_ceil_div(vectors, nox_max(nox_ceil_div(vectors, NOX_KEY_BLOCK / NOX_LANES), 1)) * NOX_LANES;
}

/* exp(x) for an x that is NaN or at most 0. Its relative error grows as the weight falls, by 6e-8 times -x. */
NOX_INLINE float nox_softmax_weight(float x) { return nox_exp2_above(x * 1.442695041f, -125.0f); }

/* Whether all elements of these rows are finite and under 2^40 in size, so that no score of them passes 2^89. */
NOX_KERNEL bool nox_are_moderate(nox_rows rows, nox_range range);

/* Copies rows side by side, as floats. */
NOX_KERNEL void nox_widen_rows(nox_rows rows, int64_t count, float *target);

/* scores[q][i] = queries[q] . keys[i], with NOX_KEY_BLOCK scores to a line. As many rows of `next` are prefetched. */
NOX_KERNEL void nox_multiply_keys(const float *const *queries, int64_t query_count, nox_rows keys, int64_t count, float *scores,
                                  nox_rows next);

/* One block of a running softmax, for NOX_LANES queries side by side. The scores become their exponentials, relative
 * to the new `peak`. `decay` is what the earlier blocks' results must be scaled by; `total` already is. */
NOX_KERNEL void nox_softmax_step(float *scores, int64_t stride, int64_t keys, float *peak, double *total, float *decay);

/* `nox_softmax_step` for one query, whose scores lie side by side as `nox_multiply_keys` left them. Returns the decay. */
NOX_KERNEL float nox_softmax_row(float *scores, int64_t count, float *peak, double *total);

/* sums[q] = sums[q] * decay[q] + the sum over i of weights[q][i] * values[i]. As many rows of `next` are prefetched. */
NOX_KERNEL void nox_multiply_values(const float *weights, int64_t query_count, nox_rows values, int64_t count, const float *decay,
                                    double *sums, nox_rows next);

/* Adds up what the parts of one query's keys gave: each `width` sums, their total and their peak. Returns the total. */
NOX_KERNEL float nox_merge_parts(const float *partials, int64_t parts, int64_t width, float *sums);

/* The parts of attention's gradient. `block` is how many queries the kernel takes at a time. That suits the best of the
 * module's architectures, so it may be more than this one's tile is wide. */

NOX_INLINE float nox_dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
#pragma omp simd reduction(+:sum)
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

/* Lays at most `block` dense rows out for `nox_multiply` twice, padded with zeros to whole vectors: as the
 * columns of one panel, and as lines of as many panels as their width needs. */
NOX_KERNEL void nox_pack_both_ways(int block, const float *rows, int64_t count, int64_t width, float *transposed, float *panels, int64_t panel_stride);

/* For NOX_LANES queries side by side, turns scores into weights, and the gradients of the weights into those of the scores.
 * `mean` is the weighted mean of the former. `factors` are dropout's, or null; they and `slopes` have `block` to a line. */
NOX_KERNEL void nox_softmax_slopes(int block, float *scores, int64_t stride, float *slopes, const float *factors, int64_t keys, const float *shift,
                                   const float *inverse, const float *mean);

/* target[key][d] += the sum over `queries` of lines[key][query] * the query's line of `panels`, for at most NOX_GRADIENT_KEYS keys.
 * `sums` is room for `block` floats for each key. */
NOX_KERNEL void nox_add_to_keys(int block, const float *lines, int64_t line_stride, int64_t keys, nox_range queries, const float *panels,
                                int64_t panel_stride, int64_t width, float *target, int64_t target_stride, float *sums);
