/* The tiles of tiling.h for 8-bit values: a lane holds four of them, and adds their dot product to an int32. */

#if defined(__AVX2__) && NOX_LANES >= 8
NOX_INLINE vector add_halves(vector sums, halves a, halves b) {
    vector products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+" REGISTER(sums), "=&" REGISTER(products) : REGISTER(a), REGISTER(b));
    return sums;
}

/* Widens the even bytes and then the odd ones to 16 bits, where nothing can saturate. */
NOX_INLINE vector add_widened(vector sums, vector weights, const float *four, const int part) {
    const unsigned_halves values = (unsigned_halves)spread_word(four);
    if (part) return add_halves(sums, (halves)(values >> 8), (halves)weights >> 8);
    return add_halves(sums, (halves)(values << 8 >> 8), (halves)((unsigned_halves)weights << 8) >> 8);
}
DEFINE_TILES(widened, 2, false)

/* vpmaddubsw saturates the sum of two products at 16 bits, so it is only for weights that are proved too small for that. */
NOX_INLINE vector add_paired(vector sums, vector weights, const float *four, NOX_UNUSED const int part) {
    vector products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+" REGISTER(sums), "=&" REGISTER(products) : REGISTER(spread_word(four)), REGISTER(weights), SPARE(ones.all));
    return sums;
}
DEFINE_TILES(paired, 1, false)

#else
NOX_INLINE vector add_widened(vector sums, vector weights, const float *four, const int part) {
    const integers widened = (integers)((unsigned_integers)weights << (24 - 8 * part)) >> 24;
    return (vector)((integers)sums + widened * (int32_t)((const NOX_CODE *)four)[part]);
}
DEFINE_TILES(widened, 4, false)
#define paired_tiles widened_tiles
#endif

#ifdef DOT
NOX_INLINE vector add_dotted(vector sums, vector weights, const float *four, NOX_UNUSED const int part) {
    DOT(sums, spread_word(four), weights);
    return sums;
}
DEFINE_TILES(dotted, 1, false)
#endif

NOX_INLINE tile_function *const *integer_tiles(NOX_UNUSED int traits, bool pairs_fit) {
#ifdef DOT
    if (traits & DOT_KIND) return dotted_tiles;
#endif
    return pairs_fit ? paired_tiles : widened_tiles;
}

void nox_multiply_integers(const nox_integer_matmul *p, int traits) {
    const nox_matmul words = {.rows = (const float *const *)p->rows, .row_count = p->row_count, .taps = p->taps, .k_size = p->k_size / 4,
                              .step = 1, .panel = (const float *)p->panel, .width = p->width, .columns = p->columns,
                              .sums = (float *)p->sums, .prefetch = true};
    multiply(&words, integer_tiles(traits, p->pairs_fit), false);
}
