/* A depthwise conv with many taps works on a dense copy of a patch of its input, NOX_PATCH_CHANNELS channels at a time. */

/* sums[p][c] = the sum over t < taps of patch[offsets[t] + p * step + c] * weights[t][c], for p < NOX_STRIP. */
NOX_KERNEL void nox_depthwise_strip(const float *patch, const int32_t *offsets, int64_t taps, int64_t step, const float *weights, float *sums);
