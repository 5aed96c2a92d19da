NOX_KERNEL void tanh_amax_sub_exp_kernel(nox_team team, const float *in0, float *out0, int64_t dim_n) {
    const nox_range share = nox_share(team, dim_n, dim_n * 28125 / 2);
    for (int64_t i0 = share.begin; i0 < share.end; i0++) {
        float total0 = -NOX_INF;
        int total0_nan = 0;
        float *const restrict kept1 = nox_scratch(team, 0); /* [5000] */
        #pragma omp simd reduction(max:total0) reduction(|:total0_nan)
        for (int64_t j0 = 0; j0 < 5000; j0++) {
            const float v2 = in0[i0 * 5000 + j0];
            const float v3 = nox_tanhf(v2);
            kept1[j0] = v3;
            total0 = v3 > total0 ? v3 : total0;
            total0_nan |= v3 != v3;
        }
        if (total0_nan) total0 = NOX_NAN;
        double total4 = 0.0f;
        float *const restrict kept5 = nox_scratch(team, 20032); /* [5000] */
        #pragma omp simd reduction(+:total4)
        for (int64_t j0 = 0; j0 < 5000; j0++) {
            const float v6 = nox_expf((kept1[j0] - total0));
            kept5[j0] = v6;
            total4 += v6;
        }
        #pragma omp simd
        for (int64_t j0 = 0; j0 < 5000; j0++) {
            out0[i0 * 5000 + j0] = kept5[j0] / ((float)total4);
        }
    }
}
