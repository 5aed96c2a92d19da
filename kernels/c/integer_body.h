/* The tiles of tile_body.h for 8-bit values: a lane holds four of them, and adds their dot product to an int32. */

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
DEFINE_TILES(widened, 2)

/* vpmaddubsw saturates the sum of two products at 16 bits, so it is only for weights that are proved too small for that. */
NOX_INLINE vector add_paired(vector sums, vector weights, const float *four, const int part) {
    vector products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+" REGISTER(sums), "=&" REGISTER(products) : REGISTER(spread_word(four)), REGISTER(weights), SPARE(ones.all));
    return sums;
}
DEFINE_TILES(paired, 1)

#else
NOX_INLINE vector add_widened(vector sums, vector weights, const float *four, const int part) {
    const integers widened = (integers)((unsigned_integers)weights << (24 - 8 * part)) >> 24;
    return (vector)((integers)sums + widened * (int32_t)((const NOX_CODE *)four)[part]);
}
DEFINE_TILES(widened, 4)
#define paired_tiles widened_tiles
#endif

static tile_function *const *dot_tiles;

#ifdef DOT
NOX_INLINE vector add_dotted(vector sums, vector weights, const float *four, const int part) {
    DOT(sums, spread_word(four), weights);
    return sums;
}
DEFINE_TILES(dotted, 1)

static __attribute__((constructor)) void choose_tiles(void) { dot_tiles = has_dot_products() ? dotted_tiles : 0; }
#endif

void nox_multiply_integers(const nox_integer_matmul *p) {
    const nox_matmul words = {(const float *const *)p->rows, p->row_count, p->taps, p->k_size / 4, 1, (const float *)p->panel,
                               p->width, p->columns, (float *)p->sums, .prefetch = true};
    multiply(&words, dot_tiles ? dot_tiles : p->pairs_fit ? paired_tiles : widened_tiles);
}
