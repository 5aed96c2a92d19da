NOX_KERNEL void copy_kernel(nox_team team, const float *in0, float *out0) {
    if (team.id > 0) return;
    #pragma omp simd
    for (int64_t i0 = 0; i0 < 2; i0++) {
        const float v0 = in0[i0];
        out0[i0] = v0;
    }
}
