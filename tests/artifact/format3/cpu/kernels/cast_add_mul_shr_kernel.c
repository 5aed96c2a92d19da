NOX_KERNEL void cast_add_mul_shr_kernel(nox_team team, const int64_t *in0, const int64_t *in1, const uint64_t *in2, float *out0) {
    if (team.id > 0) return;
    const int64_t v1 = in1[0];
    const uint64_t v2 = ((uint64_t)v1 + 1u) * 11400714819323198485ull;
    const uint64_t v3 = (v2 ^ (uint64_t)nox_shr_unsigned(v2, 30u)) * 13787848793156543929ull;
    const uint64_t v4 = (v3 ^ (uint64_t)nox_shr_unsigned(v3, 27u)) * 10723151780598845931ull;
    const int64_t v5 = in0[0];
    const uint64_t v6 = (v4 ^ (uint64_t)nox_shr_unsigned(v4, 31u)) ^ (uint64_t)v5;
    const uint64_t v7 = v6 * 11400714819323198485ull;
    const uint64_t v8 = (v7 ^ (uint64_t)nox_shr_unsigned(v7, 30u)) * 13787848793156543929ull;
    const uint64_t v9 = (v8 ^ (uint64_t)nox_shr_unsigned(v8, 27u)) * 10723151780598845931ull;
    const uint64_t v10 = v9 ^ (uint64_t)nox_shr_unsigned(v9, 31u);
    #pragma omp simd
    for (int64_t i0 = 0; i0 < 4; i0++) {
        const uint64_t v0 = in2[i0];
        const uint64_t v11 = (v0 + v10) * 11400714819323198485ull;
        const uint64_t v12 = (v11 ^ (uint64_t)nox_shr_unsigned(v11, 30u)) * 13787848793156543929ull;
        const uint64_t v13 = (v12 ^ (uint64_t)nox_shr_unsigned(v12, 27u)) * 10723151780598845931ull;
        const uint64_t v14 = v13 ^ (uint64_t)nox_shr_unsigned(v13, 31u);
        const float v15 = (float)(int64_t)(uint64_t)nox_shr_unsigned(v14, 40u) * 5.9604645e-08f;
        out0[i0] = v15;
    }
}
