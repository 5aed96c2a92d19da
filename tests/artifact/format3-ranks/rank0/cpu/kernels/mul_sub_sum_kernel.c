NOX_KERNEL void mul_sub_sum_kernel(nox_team team, const float *in0, const float *in1, float *out0, int64_t dim_d0) {
    if (team.id > 0) return;
    double total0 = 0.0f;
    for (int64_t j0 = 0; j0 < dim_d0; j0++) {
        #pragma omp simd reduction(+:total0)
        for (int64_t j1 = 0; j1 < 6; j1++) {
            const float v1 = in0[j0 * 12 + j1];
            const float v2 = in1[j1];
            const float v3 = (v1 * v2) - 1.0f;
            total0 += v3 * v3;
        }
    }
    out0[0] = ((float)total0);
}
