/* The tiles of tile_body.h for 8-bit values: a lane holds four of them, and adds their dot product to an int32.
 *
 * The dot-product instructions are not part of any target. They are written in assembly and chosen when the library is
 * loaded, so one build serves processors with and without them. -DNOX_NO_DOT_PRODUCTS leaves them out. */

NOX_INLINE integers spread_word(const float *four) {
    int32_t word;
    __builtin_memcpy(&word, (const char *)four, sizeof word);
    return (integers){0} + word;
}

#if defined(__AVX2__) && NOX_LANES >= 8
#include <cpuid.h>

typedef int16_t halves __attribute__((vector_size(NOX_LANES * 4)));
typedef uint16_t unsigned_halves __attribute__((vector_size(NOX_LANES * 4)));

#if NOX_LANES == 16
#define REGISTER "v"
#define SPARE "v"
#define DOT_PRODUCT "vpdpbusd"
#else
#define REGISTER "x"
#define SPARE "m" /* a tile leaves none of the 16 registers free */
#if defined(__clang__) ? __clang_major__ >= 13 : __GNUC__ >= 11
#define DOT_PRODUCT "%{vex%} vpdpbusd"
#endif
#endif

static __attribute__((unused)) bool has_dot_products(void) {
    unsigned a, b, c, d;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return false;
    return NOX_LANES == 16 ? c >> 11 & 1 : a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}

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
    static const union { int16_t each[2 * NOX_LANES]; halves all; } ones = {{[0 ... 2 * NOX_LANES - 1] = 1}};
    vector products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+" REGISTER(sums), "=&" REGISTER(products) : REGISTER(spread_word(four)), REGISTER(weights), SPARE(ones.all));
    return sums;
}
DEFINE_TILES(paired, 1)

#ifdef DOT_PRODUCT
#define DOT(sums, values, weights) __asm__(DOT_PRODUCT " %2, %1, %0" : "+" REGISTER(sums) : REGISTER(values), REGISTER(weights))
#endif

#else
NOX_INLINE vector add_widened(vector sums, vector weights, const float *four, const int part) {
    const integers widened = (integers)((unsigned_integers)weights << (24 - 8 * part)) >> 24;
    return (vector)((integers)sums + widened * (int32_t)((const NOX_CODE *)four)[part]);
}
DEFINE_TILES(widened, 4)
#define paired_tiles widened_tiles

#if defined(__aarch64__) && defined(__linux__) && NOX_SIGNED_ACTIVATIONS
#include <sys/auxv.h>

static __attribute__((unused)) bool has_dot_products(void) { return getauxval(AT_HWCAP) >> 20 & 1; }

#define DOT(sums, values, weights) \
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(values), "w"(weights))
#endif
#endif

static tile_function *const *dot_tiles;

#if defined(DOT) && !defined(NOX_NO_DOT_PRODUCTS)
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
