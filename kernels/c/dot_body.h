/* DOT(sums, unsigned_bytes, signed_bytes) adds the dot product of each lane's four bytes. On Arm both are signed.
 *
 * These instructions are not part of any target. They are written in assembly and chosen when the library is loaded, so
 * one build serves processors with and without them. -DNOX_NO_DOT_PRODUCTS leaves them out. */

typedef int16_t halves __attribute__((vector_size(NOX_LANES * 4)));
typedef uint16_t unsigned_halves __attribute__((vector_size(NOX_LANES * 4)));

NOX_INLINE integers spread_word(const void *four) {
    int32_t word;
    __builtin_memcpy(&word, four, sizeof word);
    return (integers){0} + word;
}

#if defined(__AVX2__) && NOX_LANES >= 8
#include <cpuid.h>

static const union { int16_t each[2 * NOX_LANES]; halves all; } ones __attribute__((unused)) = {{[0 ... 2 * NOX_LANES - 1] = 1}};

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

#if defined(DOT_PRODUCT) && !defined(NOX_NO_DOT_PRODUCTS)
#define DOT(sums, a, b) __asm__(DOT_PRODUCT " %2, %1, %0" : "+" REGISTER(sums) : REGISTER(a), REGISTER(b))
#endif

#elif defined(__aarch64__) && defined(__linux__) && NOX_SIGNED_ACTIVATIONS && !defined(NOX_NO_DOT_PRODUCTS)
#include <sys/auxv.h>

static __attribute__((unused)) bool has_dot_products(void) { return getauxval(AT_HWCAP) >> 20 & 1; }

#define DOT(sums, a, b) __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b))
#endif
