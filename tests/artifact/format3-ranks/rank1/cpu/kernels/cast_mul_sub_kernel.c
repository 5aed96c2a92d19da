NOX_KERNEL void cast_mul_sub_kernel(nox_team team, const double *in0, const float *in1, const float *in2, float *out0) {
    const nox_range share = nox_share(team, 2, 7);
    const double v1 = in0[0];
    const float v2 = (float)v1;
    for (int64_t i0 = share.begin; i0 < share.end; i0++) {
        #pragma omp simd
        for (int64_t i1 = 0; i1 < 3; i1++) {
            const float v0 = in2[i1 + 3];
            const float v3 = in1[i1];
            out0[i0 * 3 + i1] = v0 - (v2 * v3);
        }
    }
}
