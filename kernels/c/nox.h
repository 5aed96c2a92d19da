/* What every generated C file starts with: attributes, and integer arithmetic that never traps. */

/* The x87 unit keeps surplus digits and alters some NaNs that it copies, and the kernels allow for neither. */
#if defined(__i386__) && !defined(__SSE2_MATH__)
#ifdef __clang__
#error "on 32-bit x86, add -msse2 -mfpmath=sse to CFLAGS"
#endif
#pragma GCC target("sse2,fpmath=sse")
#endif

/* Where one selection feeds another, as in log(exp(x)), these passes make branches that keep the loop from being
 * vectorised. Before gcc 12 the pragma would also undo the command's options. */
#if !defined(__clang__) && __GNUC__ >= 12
#pragma GCC optimize("no-thread-jumps", "no-tree-pre")
#endif

#include <stdbool.h>
#include <stdint.h>

/* False alarms: a model may compare a value with itself, or with a limit of its type. */
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
#ifdef __clang__
#pragma GCC diagnostic ignored "-Wpass-failed" /* `omp simd` allows vectors, and some loops are better without */
#else
#pragma GCC diagnostic ignored "-Wbool-compare"
/* gcc cannot see that one loop reads only what another has written. */
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#define NOX_INLINE static inline __attribute__((always_inline, unused))
#define NOX_ALIGNED __attribute__((aligned(64)))
#define NOX_UNUSED __attribute__((unused)) /* on some processors, or by some models */

#if defined(__SSE2__) || defined(__aarch64__) || defined(__ALTIVEC__) || defined(__wasm_simd128__)
#define NOX_HAS_VECTORS 1
#else
#define NOX_HAS_VECTORS 0
#endif

/* For a loop whose count is a constant. Given a count, clang leaves a shorter loop as it is, and its arrays in memory.
 * Without a vector unit each lane is already an instruction of its own, and the registers could not hold the arrays. */
#if !NOX_HAS_VECTORS
#define UNROLLED _Pragma("GCC unroll 1")
#elif defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

/* Inlining a kernel, or cloning it for each caller's constants, would only compile it again. */
#if __has_attribute(noipa)
#define NOX_ONCE __attribute__((noipa))
#else
#define NOX_ONCE __attribute__((noinline))
#endif
#define NOX_KERNEL __attribute__((visibility("hidden"))) NOX_ONCE

typedef struct { int64_t begin, end; } nox_range;

NOX_INLINE int64_t nox_min(int64_t a, int64_t b) { return a < b ? a : b; }
NOX_INLINE int64_t nox_max(int64_t a, int64_t b) { return a > b ? a : b; }
NOX_INLINE int64_t nox_floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }
NOX_INLINE int64_t nox_floor_mod(int64_t a, int64_t b) { return a % b + (a % b < 0 ? b : 0); }
NOX_INLINE int64_t nox_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Hides a constant from gcc 12, which miscompiles four kinds of load. One whose mask is a constant can become a whole
 * load, which may fault. Masked ones of a constant stride can give wrong elements. Those of a constant backward stride
 * also read the gap behind their first element, which may fault. A gather at the result of a comparison takes true
 * for -1. */
NOX_INLINE int64_t nox_unknown_zero(void) {
    int64_t zero = 0;
    __asm__("" : "+r"(zero));
    return zero;
}

/* The thread's floating-point control word. With the bit NOX_FLUSHES, which `torch.set_flush_denormal` and libraries that
 * were built with fast math set, a subnormal operand counts as 0. */
#if defined(__x86_64__)
#define NOX_FLUSHES 0x40u
NOX_INLINE uint64_t nox_float_mode(void) { return __builtin_ia32_stmxcsr(); }
NOX_INLINE void nox_set_float_mode(uint64_t mode) { __asm__ volatile("ldmxcsr %0" : : "m"((uint32_t){mode}) : "memory"); }
#elif defined(__aarch64__)
#define NOX_FLUSHES 0x1000000u
NOX_INLINE uint64_t nox_float_mode(void) { uint64_t mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
NOX_INLINE void nox_set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#define NOX_FLUSHES 0u
NOX_INLINE uint64_t nox_float_mode(void) { return 0; }
NOX_INLINE void nox_set_float_mode(NOX_UNUSED uint64_t mode) {}
#endif

NOX_INLINE void nox_prefetch(const void *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)start + at, 0, 2);
}

/* Dividing by 0 gives 0, and the least integer over -1 wraps round. */
NOX_INLINE int64_t nox_quotient(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b; }
NOX_INLINE int64_t nox_remainder(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }
NOX_INLINE uint64_t nox_quotient_unsigned(uint64_t a, uint64_t b) { return b == 0 ? 0 : a / b; }
NOX_INLINE uint64_t nox_remainder_unsigned(uint64_t a, uint64_t b) { return b == 0 ? 0 : a % b; }

/* A shift by a negative amount, or by the width or more, shifts everything out. */
NOX_INLINE uint64_t nox_shl(uint64_t a, uint64_t by) { return by < 64 ? a << (by & 63) : 0; }
NOX_INLINE int64_t nox_shr(int64_t a, uint64_t by) { return a >> (by < 64 ? by : 63); }
NOX_INLINE uint64_t nox_shr_unsigned(uint64_t a, uint64_t by) { return by < 64 ? a >> (by & 63) : 0; }

NOX_INLINE uint64_t nox_pow_unsigned(uint64_t base, uint64_t exponent) {
    uint64_t result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

NOX_INLINE int64_t nox_pow(int64_t base, int64_t exponent) {
    if (exponent >= 0) return (int64_t)nox_pow_unsigned((uint64_t)base, (uint64_t)exponent);
    return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
}

#define NOX_BITCAST(from, to, x) (((union { from source; to target; }){.source = (x)}).target)
