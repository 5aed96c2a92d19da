NOX_KERNEL void copy_kernel(nox_team team, const float *in0, float *out0) {
    if (team.id > 0) return;
    const float v0 = in0[0];
    out0[0] = v0;
}
