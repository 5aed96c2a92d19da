NOX_KERNEL void gather_exp_sum_add_kernel(nox_team team, const float *in0, const float *in1, const int64_t *in2, float *out0, float *out1, int64_t *out2, int64_t dim_N, int64_t dim_first_fault) {
    if (team.id > 0) return;
    float total0 = 0.0f;
    bool kept1[8] NOX_ALIGNED;
    float kept2[8] NOX_ALIGNED;
    #pragma omp simd reduction(+:total0)
    for (int64_t j0 = 0; j0 < dim_N; j0++) {
        const int64_t v3 = in2[j0];
        const bool v4 = v3 < 0;
        const int64_t v5 = v3 + 64;
        const int64_t v6 = v4 ? v5 : v3;
        const bool v7 = (0 <= v6) & (v6 < 64);
        kept1[j0] = v7;
        const int64_t t0 = v7 ? v6 : 0;
        const float v8 = in0[t0];
        const float v9 = nox_expf(v8);
        kept2[j0] = v9;
        total0 += v9;
    }
    const float v10 = in1[0];
    out0[0] = v10 + total0;
    #pragma omp simd
    for (int64_t j0 = 0; j0 < dim_N; j0++) {
        const int64_t v11 = in2[j0];
        const bool v12 = v11 < 0;
        const int64_t v13 = v11 < 9223372036854775806ll ? v11 : 9223372036854775806ll;
        const int64_t v14 = v13 + 1;
        const int64_t v15 = v12 ? v11 : v14;
        const bool v16 = !kept1[j0];
        out1[j0] = kept2[j0];
        if (v16) out2[dim_first_fault] = v15;
    }
}
