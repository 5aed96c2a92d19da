/* The vector types of the microkernels. */

typedef float vector __attribute__((vector_size(NOX_LANES * 4), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(NOX_LANES * 4), aligned(1), may_alias));
typedef uint32_t unsigned_integers __attribute__((vector_size(NOX_LANES * 4), aligned(1), may_alias));

#if NOX_LANES == 16
#define ZIP(a, b, from) __builtin_shufflevector(a, b, from, from + 16, from + 1, from + 17, from + 2, from + 18, from + 3, \
    from + 19, from + 4, from + 20, from + 5, from + 21, from + 6, from + 22, from + 7, from + 23)
#elif NOX_LANES == 8
#define ZIP(a, b, from) __builtin_shufflevector(a, b, from, from + 8, from + 1, from + 9, from + 2, from + 10, from + 3, from + 11)
#else
#define ZIP(a, b, from) __builtin_shufflevector(a, b, from, from + 4, from + 1, from + 5)
#endif
/* The same within each four lanes, which is cheaper where shuffles across them take several instructions. */
#if NOX_LANES == 16
#define ZIP_QUARTETS(a, b, from) __builtin_shufflevector(a, b, from, from + 16, from + 1, from + 17, from + 4, from + 20, from + 5, \
    from + 21, from + 8, from + 24, from + 9, from + 25, from + 12, from + 28, from + 13, from + 29)
#elif NOX_LANES == 8
#define ZIP_QUARTETS(a, b, from) __builtin_shufflevector(a, b, from, from + 8, from + 1, from + 9, from + 4, from + 12, from + 5, from + 13)
#else
#define ZIP_QUARTETS ZIP
#endif

/* `sums + a * b`. A tile fills AVX2's sixteen registers, and gcc spills unless each sum keeps its own. */
NOX_INLINE vector plus_product(vector sums, vector a, vector b) {
#if defined(__FMA__) && NOX_LANES == 8
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
#else
    return sums + a * b;
#endif
}

NOX_INLINE vector in_each_lane(float element) { return element - (vector){0}; }

#if !defined(__clang__) && __GNUC__ < 12
typedef int32_t picks __attribute__((vector_size(NOX_LANES * 4)));
#define __builtin_shufflevector(a, b, ...) __builtin_shuffle(a, b, (picks){__VA_ARGS__})
#endif
