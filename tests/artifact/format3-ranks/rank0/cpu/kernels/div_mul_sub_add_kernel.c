NOX_KERNEL void div_mul_sub_add_kernel(nox_team team, const float *in0, const float *in1, const float *in2, float *out0, int64_t dim_d0) {
    if (team.id > 0) return;
    double total0[6] NOX_ALIGNED;
    #pragma omp simd
    for (int64_t i0 = 0; i0 < 6; i0++) {
        total0[i0] = 0.0f;
    }
    const float v1 = in0[0];
    const float v2 = 1.0f / v1;
    for (int64_t j0 = 0; j0 < dim_d0; j0++) {
        #pragma omp simd
        for (int64_t i0 = 0; i0 < 6; i0++) {
            const float v3 = in1[i0 + j0 * 12];
            const float v4 = in2[i0];
            const float v5 = v2 * ((v3 * v4) - 1.0f);
            total0[i0] += (v5 + v5) * v3;
        }
    }
    #pragma omp simd
    for (int64_t i0 = 0; i0 < 6; i0++) {
        out0[i0] = ((float)total0[i0]);
    }
}
