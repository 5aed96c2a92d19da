NOX_KERNEL void cast_kernel(nox_team team, float *out0, int64_t dim_n) {
    if (team.id > 0) return;
    out0[0] = (float)(dim_n * 6);
}
