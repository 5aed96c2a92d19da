/* The definitions behind the parts of attention's gradient in attention.h. */

void nox_pack_both_ways(int block, const float *rows, int64_t count, int64_t width, float *transposed, float *panels, int64_t panel_stride) {
    const int64_t whole = count - count % NOX_LANES;
    for (int64_t d = 0; d < width && whole < count; d++) *(vector *)(transposed + d * block + whole) = (vector){0};
    nox_transpose(rows, width, count, width, transposed, block);
    for (int64_t d = 0; d < width; d += NOX_LANES) {
        float *line = panels + d / block * panel_stride + d % block;
        for (int64_t i = 0; i < count; i++, line += block)
            if (d + NOX_LANES <= width) *(vector *)line = *(const vector *)(rows + i * width + d);
            else for (int lane = 0; lane < NOX_LANES; lane++) line[lane] = d + lane < width ? rows[i * width + d + lane] : 0;
    }
}

NOX_INLINE void softmax_slopes(int block, float *restrict scores, int64_t stride, float *restrict slopes, const float *restrict factors, int64_t keys,
                               const float *restrict shift, const float *restrict inverse, const float *restrict mean, const bool drops) {
    for (int64_t key = 0; key < keys; key++)
#pragma omp simd
        for (int lane = 0; lane < NOX_LANES; lane++) {
            const int64_t at = key * block + lane;
            const float weight = nox_softmax_weight(scores[key * stride + lane] - shift[lane]) * inverse[lane];
            const float factor = drops ? factors[at] : 1.0f;
            scores[key * stride + lane] = weight * factor;
            slopes[at] = weight * (slopes[at] * factor - mean[lane]);
        }
}

void nox_softmax_slopes(int block, float *scores, int64_t stride, float *slopes, const float *factors, int64_t keys, const float *shift,
                        const float *inverse, const float *mean) {
    if (factors) softmax_slopes(block, scores, stride, slopes, factors, keys, shift, inverse, mean, true);
    else softmax_slopes(block, scores, stride, slopes, factors, keys, shift, inverse, mean, false);
}

void nox_add_to_keys(int block, const float *lines, int64_t line_stride, int64_t keys, nox_range queries, const float *panels, int64_t panel_stride,
                     int64_t width, float *target, int64_t target_stride, float *sums) {
    const float *rows[NOX_GRADIENT_KEYS];
    for (int64_t key = 0; key < keys; key++) rows[key] = lines + key * line_stride + queries.begin;
    for (int64_t first = 0; first < width; first += block, panels += panel_stride) {
        const int64_t columns = nox_min(block, width - first);
        nox_multiply(&(nox_matmul){.rows = rows, .row_count = keys, .taps = 1, .k_size = queries.end - queries.begin, .step = 1,
                                   .panel = panels + queries.begin * block, .width = block, .columns = columns, .sums = sums});
        for (int64_t key = 0; key < keys; key++) {
            float *const row = target + key * target_stride + first;
            const float *const line = sums + key * block;
            int64_t d = 0;
            for (; d + NOX_LANES <= columns; d += NOX_LANES) *(vector *)(row + d) += *(const vector *)(line + d);
            for (; d < columns; d++) row[d] += line[d];
        }
    }
}
