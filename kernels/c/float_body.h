/* The tiles of tiling.h for floats. */

NOX_INLINE vector add_floats(vector sums, vector weights, const float *element, NOX_UNUSED const int part) {
    return plus_product(sums, weights, in_each_lane(*element));
}
DEFINE_TILES(floats, 1, true)

void nox_multiply(const nox_matmul *p) { multiply(p, floats_tiles, true); }
