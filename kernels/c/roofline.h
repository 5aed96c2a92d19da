/* Measures the machine: multiply-adds that depend on nothing, and a read of more memory than any cache holds. */

typedef float vector __attribute__((vector_size(NOX_LANES * 4), aligned(4), may_alias));
enum { CHAINS = NOX_TILE_ROWS * NOX_VECTORS };

/* Returns the number of operations; `sink` keeps them from being optimised away. */
int64_t multiply_add(int threads, int64_t rounds, float *sink) {
#pragma omp parallel num_threads(threads)
    {
        vector sums[CHAINS], factor = (vector){0} + sink[0];
        for (int i = 0; i < CHAINS; i++) sums[i] = factor + (float)i;
        for (int64_t round = 0; round < rounds; round++)
            UNROLLED for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
        for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];
        if (sums[0][0] == 1.0f) *(vector *)sink = sums[0];
    }
    return 2 * rounds * CHAINS * NOX_LANES * threads;
}

/* Returns the number of bytes. Four streams at once keep more reads in flight than one does. */
int64_t stream(int threads, int64_t floats, float *data) {
    const int64_t quarter = floats / 4;
    float sum = 0.0f;
#pragma omp parallel for simd num_threads(threads) reduction(+ : sum)
    for (int64_t i = 0; i < quarter; i++) sum += (data[i] + data[quarter + i]) + (data[2 * quarter + i] + data[3 * quarter + i]);
    return sum == 1.0f ? 0 : quarter * 16;
}
