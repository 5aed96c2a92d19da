/* The tiles of tiling.h for bfloat16: a lane holds two values, and adds their dot product to a float. */

NOX_INLINE vector add_bfloat16_halves(vector sums, vector weights, const float *two, const int part) {
    const unsigned_integers x = (unsigned_integers)spread_word(two), y = (unsigned_integers)weights;
    return part ? sums + (vector)(x & 0xffff0000u) * (vector)(y & 0xffff0000u) : sums + (vector)(x << 16) * (vector)(y << 16);
}
DEFINE_TILES(bfloat16_halves, 2, true)

#if NOX_LANES == 16 && !defined(NOX_NO_DOT_PRODUCTS)
#define HAS_BFLOAT16_DOTS
NOX_INLINE vector add_bfloat16_dots(vector sums, vector weights, const float *two, NOX_UNUSED const int part) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(spread_word(two)), "v"(weights));
    return sums;
}
DEFINE_TILES(bfloat16_dots, 1, true)
#endif

void nox_multiply_bfloat16(const nox_matmul *p, NOX_UNUSED int traits) {
    tile_function *const *tiles = bfloat16_halves_tiles;
#ifdef HAS_BFLOAT16_DOTS
    if (traits & NOX_BFLOAT16_DOT) tiles = bfloat16_dots_tiles;
#endif
    multiply(p, tiles, true);
}
