NOX_KERNEL void add_kernel(nox_team team, const int64_t *in0, int64_t *out0) {
    if (team.id > 0) return;
    const int64_t v0 = in0[0];
    out0[0] = v0 + 1;
}
