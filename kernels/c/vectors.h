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
#if !defined(__clang__) && __GNUC__ < 12
typedef int32_t picks __attribute__((vector_size(NOX_LANES * 4)));
#define __builtin_shufflevector(a, b, ...) __builtin_shuffle(a, b, (picks){__VA_ARGS__})
#endif
