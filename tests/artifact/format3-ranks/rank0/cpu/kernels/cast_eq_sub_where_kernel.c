NOX_KERNEL void cast_eq_sub_where_kernel(nox_team team, const int64_t *in0, const double *in1, const float *in2, const float *in3, const float *in4, float *out0) {
    if (team.id > 0) return;
    const double v0 = in1[2];
    const float v1 = (float)v0;
    const int64_t v3 = in0[0];
    const bool v4 = (double)v3 == 0.0;
    const double v5 = in1[3];
    const double v6 = 1.0 - v5;
    const float v7 = (float)(v4 ? 1.0 : v6);
    const double v8 = in1[1];
    const float v9 = (float)v8;
    const bool v10 = v9 == 0.0f;
    #pragma omp simd
    for (int64_t i0 = 0; i0 < 3; i0++) {
        const float v2 = in3[i0];
        const float v11 = in4[i0];
        const float v12 = in4[i0 + 3];
        const float v13 = v11 + v12;
        const float v14 = in2[i0];
        const float v15 = v13 + (v9 * v14);
        out0[i0] = (v1 * v2) + (v7 * (v10 ? v13 : v15));
    }
}
