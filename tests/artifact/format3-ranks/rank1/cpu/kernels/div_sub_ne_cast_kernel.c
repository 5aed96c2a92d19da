NOX_KERNEL void div_sub_ne_cast_kernel(nox_team team, const float *in0, const float *in1, float *out0, int64_t *out1, int64_t dim_first_fault) {
    if (team.id > 0) return;
    const float v0 = in0[0];
    const float v1 = in1[0];
    const float v2 = v0 / v1;
    const int64_t v3 = (int64_t)((v2 - v2) != 0.0f);
    const bool v4 = v3 < 0;
    const int64_t v5 = (v3 < 9223372036854775806ll ? v3 : 9223372036854775806ll) + 1;
    const int64_t v6 = v4 ? v3 : v5;
    const bool v7 = (0 <= v3) & (v3 < 1);
    const bool v8 = !v7;
    out0[0] = v2;
    if (v8) out1[dim_first_fault] = v6;
}
