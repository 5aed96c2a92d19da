/* DOT(sums, unsigned_bytes, signed_bytes) adds the dot product of each lane's four bytes. On Arm both are signed.
 *
 * These instructions are not part of any target. They are written in assembly and used if `nox_traits` has DOT_KIND,
 * so one build serves processors with and without them. -DNOX_NO_DOT_PRODUCTS leaves them out. */

typedef int16_t halves __attribute__((vector_size(NOX_LANES * 4)));
typedef uint16_t unsigned_halves __attribute__((vector_size(NOX_LANES * 4)));

NOX_INLINE integers spread_word(const void *four) {
    int32_t word;
    __builtin_memcpy(&word, four, sizeof word);
    return (integers){0} + word;
}

#if defined(__AVX2__) && NOX_LANES >= 8
static const union { int16_t each[2 * NOX_LANES]; halves all; } ones NOX_UNUSED = {{[0 ... 2 * NOX_LANES - 1] = 1}};

#if NOX_LANES == 16
#define REGISTER "v"
#define SPARE "v"
#define DOT_PRODUCT "vpdpbusd"
#define DOT_KIND NOX_AVX512_VNNI
#else
#define REGISTER "x"
#define SPARE "m" /* a tile leaves none of the 16 registers free */
#if defined(__clang__) ? __clang_major__ >= 13 : __GNUC__ >= 11
#define DOT_PRODUCT "%{vex%} vpdpbusd"
#define DOT_KIND NOX_AVX_VNNI
#endif
#endif

#if defined(DOT_PRODUCT) && !defined(NOX_NO_DOT_PRODUCTS)
#define DOT(sums, a, b) __asm__(DOT_PRODUCT " %2, %1, %0" : "+" REGISTER(sums) : REGISTER(a), REGISTER(b))
#endif

#elif defined(__aarch64__) && NOX_SIGNED_ACTIVATIONS && !defined(NOX_NO_DOT_PRODUCTS)
#define DOT_KIND NOX_NEON_DOT
#ifdef __ARM_FEATURE_DOTPROD
#define ALLOW_DOT "" /* `.arch` would take away what else the compiler's flags allow */
#else
#define ALLOW_DOT ".arch armv8.4-a+simd\n\t" /* clang 14 knows no `+dotprod`, and ignores an `.arch` without a `+` */
#endif
#define DOT(sums, a, b) __asm__(ALLOW_DOT "sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b))
#endif
