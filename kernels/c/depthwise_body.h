/* The definition behind depthwise.h. */

NOX_INLINE void depthwise_strip(const float *patch, const int32_t *offsets, int64_t taps, const int64_t step, const float *weights, float *sums) {
#pragma GCC unroll 1
    for (int c = 0; c < NOX_PATCH_CHANNELS; c += 2 * NOX_LANES) {
        vector totals[NOX_STRIP][2] = {{{0}}};
#pragma GCC unroll 1
        for (int64_t tap = 0; tap < taps; tap++) {
            const float *const pixels = patch + offsets[tap] + c;
            UNROLLED for (int v = 0; v < 2; v++) {
                const vector weight = ((const vector *)(weights + tap * NOX_PATCH_CHANNELS + c))[v];
                UNROLLED for (int p = 0; p < NOX_STRIP; p++) totals[p][v] = plus_product(totals[p][v], weight, ((const vector *)(pixels + p * step))[v]);
            }
        }
        UNROLLED for (int p = 0; p < NOX_STRIP; p++)
            UNROLLED for (int v = 0; v < 2; v++) ((vector *)(sums + p * NOX_PATCH_CHANNELS + c))[v] = totals[p][v];
    }
}

void nox_depthwise_strip(const float *patch, const int32_t *offsets, int64_t taps, int64_t step, const float *weights, float *sums) {
    if (step == NOX_PATCH_CHANNELS) depthwise_strip(patch, offsets, taps, NOX_PATCH_CHANNELS, weights, sums);
    else depthwise_strip(patch, offsets, taps, step, weights, sums);
}
