#define NOX_LANES 4
#define NOX_VECTORS 2
#define NOX_TILE_ROWS 6
#define NOX_SIGNED_ACTIVATIONS 0
#define NOX_GRAIN 16000
#define NOX_STEALING_CYCLES 48000
#define NOX_LONG_SUM 8192
#define NOX_PAIRED_LINES 96
#define NOX_KEY_BLOCK 96
#define NOX_GRADIENT_KEYS 48
#define NOX_PATCH_CHANNELS 32
#define NOX_STRIP 7
#define NOX_MOST_HEAD_DIM 256
#define NOX_DECODED_FLOATS 2048
#define NOX_ROW_BLOCK 32
#define NOX_PAIR_SHARE 0.9923f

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

/* How the threads of one parallel region share a kernel's work, and wait for each other. */

enum { NOX_MOST_QUEUES = 64 }; /* further threads keep to their own shares */

typedef uint64_t nox_word __attribute__((aligned(8))); /* which 32-bit x86 would not be by itself */

/* What they have in common, each in a cache line of its own. A queue holds the tasks that its thread has not yet taken, as
 * their begin and their end in 32 bits each. It is empty between kernels. */
typedef struct {
    struct { nox_word value; } NOX_ALIGNED arrivals, barriers, queues[NOX_MOST_QUEUES];
} nox_meeting;

typedef struct {
    int id, size;
    void *scratch;        /* this thread's own, for arrays too large for its stack */
    int traits;           /* what `nox_traits` gave */
    nox_meeting *meeting; /* null for a team of one */
} nox_team;

NOX_INLINE void *nox_scratch(nox_team team, int64_t offset) { return __builtin_assume_aligned((char *)team.scratch + offset, 64); }

NOX_INLINE void nox_open_meeting(nox_meeting *meeting, int64_t threads) {
    meeting->arrivals.value = meeting->barriers.value = 0;
    for (int64_t id = 0; id < nox_min(threads, NOX_MOST_QUEUES); id++) meeting->queues[id].value = 0;
}

NOX_INLINE nox_range nox_part_of(nox_range whole, int64_t part, int64_t parts) {
    const int64_t length = whole.end - whole.begin;
    return (nox_range){whole.begin + length * part / parts, whole.begin + length * (part + 1) / parts};
}

/* How many threads are worth using for this much work: each should get NOX_GRAIN cycles. */
NOX_INLINE int nox_workers(nox_team team, int64_t cycles) { return (int)nox_max(1, nox_min(team.size, cycles / NOX_GRAIN)); }

/* This thread's part of `count` equal items that take `cycles` in all. */
NOX_INLINE nox_range nox_share(nox_team team, int64_t count, int64_t cycles) {
    const int workers = nox_workers(team, cycles);
    if (team.id >= workers) return (nox_range){0, 0};
    if (workers == 1) return (nox_range){0, count};
    return (nox_range){count * team.id / workers, count * (team.id + 1) / workers};
}

/* The same in pieces, for `for (nox_tasks share = nox_deal(...); nox_next(&share);)`, at most once between two barriers.
 * Cores differ in speed, by design or because they are shared, so a thread that has finished takes from the others' ends. */
typedef struct {
    int64_t begin, end;
    nox_meeting *meeting; /* null if this piece is all */
    int id, size, victims;
} nox_tasks;

#if defined(_OPENMP) && __GCC_ATOMIC_LLONG_LOCK_FREE == 2
#define NOX_HAS_ATOMICS
NOX_INLINE nox_tasks nox_deal(nox_team team, int64_t count, int64_t cycles) {
    const nox_range own = nox_share(team, count, cycles);
    const bool pays = team.size > 1 && team.id < NOX_MOST_QUEUES && count > team.size && count >> 31 == 0 && cycles >= NOX_STEALING_CYCLES * team.size;
    if (pays) __atomic_store_n(&team.meeting->queues[team.id].value, (uint64_t)own.begin << 32 | (uint64_t)own.end, __ATOMIC_RELAXED);
    return (nox_tasks){own.begin, own.end, pays ? team.meeting : 0, team.id, (int)nox_min(team.size, NOX_MOST_QUEUES), 0};
}

static NOX_UNUSED NOX_ONCE bool nox_take_tasks(nox_tasks *tasks) {
    /* Its own queue first, and then up to four others, near and far. */
    for (; tasks->victims < nox_min(tasks->size, 5); tasks->victims++) {
        const int64_t apart = tasks->victims ? 1 + (tasks->victims - 1) * nox_max(tasks->size / 4, 1) : 0;
        nox_word *const queue = &tasks->meeting->queues[(tasks->id + apart) % tasks->size].value;
        for (uint64_t seen = __atomic_load_n(queue, __ATOMIC_RELAXED); seen >> 32 < (uint32_t)seen;) {
            const int64_t begin = (int64_t)(seen >> 32), end = (uint32_t)seen, taken = apart ? (end - begin + 1) / 2 : (end - begin + 2) / 3;
            const uint64_t left = apart ? seen - (uint64_t)taken : seen + ((uint64_t)taken << 32);
            if (!__atomic_compare_exchange_n(queue, &seen, left, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
            tasks->begin = apart ? end - taken : begin, tasks->end = tasks->begin + taken;
            return true;
        }
    }
    return false;
}

NOX_INLINE bool nox_next(nox_tasks *tasks) { return tasks->meeting ? nox_take_tasks(tasks) : !tasks->victims++; }
#else
NOX_INLINE nox_tasks nox_deal(nox_team team, int64_t count, int64_t cycles) {
    const nox_range own = nox_share(team, count, cycles);
    return (nox_tasks){own.begin, own.end, 0, team.id, team.size, 0};
}

NOX_INLINE bool nox_next(nox_tasks *tasks) { return !tasks->victims++; }
#endif

#if defined(NOX_HAS_ATOMICS) && (defined(__unix__) || defined(__APPLE__))
int sched_yield(void);

/* OpenMP's own barrier spins for milliseconds, so where threads must share a core, each step would take a time slice. */
static NOX_UNUSED NOX_ONCE void nox_meet(nox_meeting *meeting, int size) {
    const uint64_t passed = __atomic_load_n(&meeting->barriers.value, __ATOMIC_RELAXED);
    if (__atomic_add_fetch(&meeting->arrivals.value, 1, __ATOMIC_ACQ_REL) == (passed + 1) * (uint64_t)size) {
        __atomic_store_n(&meeting->barriers.value, passed + 1, __ATOMIC_RELEASE);
        return;
    }
    for (int64_t spins = 0; __atomic_load_n(&meeting->barriers.value, __ATOMIC_ACQUIRE) == passed; spins++) {
        if (spins > 500) sched_yield();
#if defined(__x86_64__) || defined(__i386__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
}
#else
NOX_INLINE void nox_meet(NOX_UNUSED nox_meeting *meeting, NOX_UNUSED int size) {
#ifdef _OPENMP
#pragma omp barrier
#endif
}
#endif

/* A team of one may be inside a parallel region of its caller, and must not wait for that. */
NOX_INLINE void nox_barrier(nox_team team) {
    if (team.size > 1) nox_meet(team.meeting, team.size);
}

/* float32 functions without branches or calls, so that the loops around them vectorise.
 *
 * exp, erf, tanh, log, expm1 and log1p are within a relative error of 6e-7, and treat NaN and infinity as libm does.
 * exp gives 0 where the result would be subnormal. The coefficients are minimax fits on the stated ranges. */

#if defined(__FMA__) || defined(__aarch64__) || defined(__ARM_FEATURE_FMA)
#define nox_fma __builtin_fmaf
#else
#define nox_fma(a, b, c) ((a) * (b) + (c))
#endif

#define NOX_INF __builtin_inff()
#define NOX_NAN __builtin_nanf("")

NOX_INLINE uint32_t nox_bits(float x) { return NOX_BITCAST(float, uint32_t, x); }
NOX_INLINE float nox_float(uint32_t bits) { return NOX_BITCAST(uint32_t, float, bits); }

/* These pass a NaN on, unlike fmax and fmin. */
NOX_INLINE float nox_maxf(float a, float b) { return nox_float(nox_bits(a > b ? a : b) | -(uint32_t)(a != a)); }
NOX_INLINE float nox_minf(float a, float b) { return nox_float(nox_bits(a < b ? a : b) | -(uint32_t)(a != a)); }
NOX_INLINE double nox_maxd(double a, double b) { return ((a > b) | (a != a)) ? a : b; }
NOX_INLINE double nox_mind(double a, double b) { return ((a < b) | (a != a)) ? a : b; }

/* The same for a bound that is no NaN. One that the compiler can see through makes it thread branches instead. */
NOX_INLINE float nox_opaque(float x) {
    uint32_t bits = nox_bits(x);
    __asm__("" : "+r"(bits));
    return nox_float(bits);
}

/* `holds ? a : b`. gcc cannot vectorise that form if `holds` is the same in all lanes and the loop also has narrow types. */
NOX_INLINE int32_t nox_where(bool holds, int32_t a, int32_t b) { return (a & -(int32_t)holds) | (b & ~-(int32_t)holds); }
NOX_INLINE float nox_wheref(bool holds, float a, float b) { return nox_float(nox_where(holds, nox_bits(a), nox_bits(b))); }

NOX_INLINE float nox_at_leastf(float x, float bound) { return bound > x ? bound : x; }
NOX_INLINE float nox_at_mostf(float x, float bound) { return bound < x ? bound : x; }
NOX_INLINE double nox_at_leastd(double x, double bound) { return bound > x ? bound : x; }
NOX_INLINE double nox_at_mostd(double x, double bound) { return bound < x ? bound : x; }

/* exp(r) - 1 for |r| <= ln(2) / 2. */
NOX_INLINE float nox_expm1_near_zero(float r) {
    float p = nox_fma(1.390079438e-3f, r, 8.363152866e-3f);
    p = nox_fma(p, r, 4.166685798e-2f);
    p = nox_fma(p, r, 1.666657725e-1f);
    p = nox_fma(p, r, 0.5f);
    return nox_fma(p * r, r, r);
}

/* exp(x) = (1 + fraction) * 2^n. `exponent` is n where a float has its exponent. */
typedef struct { float fraction; uint32_t exponent; } nox_power;

NOX_INLINE nox_power nox_split_exp(float x) {
    const float shifter = 12582912.0f; /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */
    const float shifted = nox_fma(x, 1.442695041f, shifter), n = shifted - shifter;
    const float r = nox_fma(n, -1.428606820e-6f, nox_fma(n, -6.931457520e-1f, x));
    return (nox_power){nox_expm1_near_zero(r), nox_bits(shifted) << 23};
}

NOX_INLINE float nox_expf(float x) {
    const nox_power power = nox_split_exp(x);
    const float y = nox_float(nox_bits(power.fraction + 1.0f) + power.exponent);
    const float saturated = x < 0.0f ? 0.0f : x + NOX_INF;
    return ((x > -87.3f) & (x <= 88.72283f)) ? y : saturated;
}

/* exp(x) + offset, for |x| < 87 and an offset of 0 or -1, with no cancellation. */
NOX_INLINE float nox_exp_plus(nox_power power, float offset) {
    const float scale = nox_float(nox_bits(1.0f) + power.exponent);
    return nox_fma(power.fraction, scale, scale + offset);
}

NOX_INLINE float nox_expm1f(float x) {
    const float near = nox_exp_plus(nox_split_exp(x), -1.0f), far = nox_expf(x) - 1.0f;
    return __builtin_fabsf(x) < 17.0f ? __builtin_copysignf(near, x) : far;
}

/* x = mantissa * 2^exponent, with a mantissa between sqrt(1/2) and sqrt(2). */
typedef struct { float mantissa, exponent; } nox_parts;

NOX_INLINE nox_parts nox_split_float(float x) {
    const bool subnormal = x < 0x1p-126f;
    const uint32_t bits = nox_bits(x * (subnormal ? 0x1p24f : 1.0f));
    const int32_t exponent = (int32_t)(bits - 0x3f3504f3u) >> 23;
    return (nox_parts){nox_float(bits - ((uint32_t)exponent << 23)), (float)exponent - (subnormal ? 24.0f : 0.0f)};
}

NOX_INLINE float nox_logf(float x) {
    const nox_parts parts = nox_split_float(x);
    const float s = (parts.mantissa - 1.0f) / (parts.mantissa + 1.0f), u = s * s;
    const float series = nox_fma(nox_fma(nox_fma(2.0f / 9, u, 2.0f / 7), u, 2.0f / 5), u, 2.0f / 3);
    const float y = nox_fma(parts.exponent, 6.931471806e-1f, nox_fma(series * u, s, s + s));
    const float special = x == 0.0f ? -NOX_INF : x < 0.0f ? NOX_NAN : x;
    return ((x > 0.0f) & (x < NOX_INF)) ? y : special;
}

NOX_INLINE float nox_log1pf(float x) {
    const float sum = 1.0f + x, y = nox_logf(sum) * (x / (sum - 1.0f)); /* the ratio undoes the rounding of the sum */
    return ((sum == 1.0f) | (x == NOX_INF)) ? x : y;
}

/* erf and tanh are computed as 1 minus a small tail, so that they are right to the last place near their limits. */
NOX_INLINE float nox_erff(float x) {
    const float a = nox_at_mostf(__builtin_fabsf(x), 3.93f); /* from here on it rounds to 1 */
    float p = nox_fma(7.756214005e-6f, a, -1.041731875e-4f); /* log(erfc(a)) / a */
    p = nox_fma(p, a, 5.849241991e-4f);
    p = nox_fma(p, a, -1.580589843e-3f);
    p = nox_fma(p, a, 7.642522443e-5f);
    p = nox_fma(p, a, 1.919600590e-2f);
    p = nox_fma(p, a, -1.027882397e-1f);
    p = nox_fma(p, a, -6.366184613e-1f);
    p = nox_fma(p, a, -1.128379184f);
    return __builtin_copysignf(nox_exp_plus(nox_split_exp(p * a), -1.0f), x);
}

/* 2^x for x <= 0, to a relative error of 2e-7. It is 0 from `least` down, which is -125 or more. */
NOX_INLINE float nox_exp2_above(float x, float least) {
    const float shifter = 12583039.0f; /* 1.5 * 2^23, and the bias of an exponent */
    const float shifted = x + shifter, f = x - (shifted - shifter);
    float p = nox_fma(1.326473873e-3f, f, 9.671516668e-3f);
    p = nox_fma(p, f, 5.550733753e-2f);
    p = nox_fma(p, f, 2.402224202e-1f);
    p = nox_fma(p, f, 6.931469776e-1f);
    const float y = nox_fma(p, f, 1.0f) * nox_float(nox_bits(shifted) << 23);
    return x <= least ? 0.0f : y;
}

NOX_INLINE float nox_tanhf(float x) {
    const float a = nox_at_mostf(__builtin_fabsf(x), 10.0f);
    const nox_power power = nox_split_exp(-2.0f * a);
    const float tail = nox_exp_plus(power, 0.0f), small = nox_exp_plus(power, -1.0f);
    const bool is_large = a > 0.55f;
    const float ratio = (is_large ? tail + tail : small) / (1.0f + tail);
    return __builtin_copysignf((is_large ? 1.0f : 0.0f) - ratio, x);
}

/* These two are the middles of GELU. Their absolute error is within 2e-7, and where 1 + erf would cancel, far less. */
NOX_INLINE float nox_one_plus_erff(float x) {
    const float a = __builtin_fabsf(x);
    float p = nox_fma(-4.535855565e-5f, a, 4.455073217e-4f); /* log2(erfc(a)) / a, which falls for all a */
    p = nox_fma(p, a, -1.489440666e-3f);
    p = nox_fma(p, a, -7.746310923e-4f);
    p = nox_fma(p, a, 2.825368220e-2f);
    p = nox_fma(p, a, -1.484816155e-1f);
    p = nox_fma(p, a, -9.184163932e-1f);
    p = nox_fma(p, a, -1.627908593f);
    const float tail = nox_exp2_above(p * a, -32.0f);
    return x > 0.0f ? 2.0f - tail : tail;
}

NOX_INLINE float nox_one_plus_tanhf(float x) {
    const float power = nox_exp2_above(__builtin_fabsf(x) * -2.885390082f, -32.0f), tail = (power + power) / (power + 1.0f);
    return x > 0.0f ? 2.0f - tail : tail;
}

/* 16-bit floats are stored as their bits. Narrowing rounds to the nearest, ties to even. */
NOX_INLINE float nox_from_bfloat16(uint16_t x) { return nox_float((uint32_t)x << 16); }

NOX_INLINE uint16_t nox_to_bfloat16(float x) {
    const uint32_t bits = nox_bits(x);
    return (uint16_t)((x != x ? 0x7fc00000u : bits + 0x7fffu + (bits >> 16 & 1)) >> 16);
}

NOX_INLINE float nox_from_float16(uint16_t x) {
    const uint32_t magnitude = x & 0x7fffu, moved = magnitude << 13;
    const uint32_t normal = moved + (magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u);
    const uint32_t subnormal = nox_bits((float)(int32_t)magnitude * 0x1p-24f);
    return nox_float((magnitude < 0x400u ? subnormal : normal) | (uint32_t)(x & 0x8000u) << 16);
}

NOX_INLINE uint16_t nox_to_float16(float x) {
    const uint32_t bits = nox_bits(x), magnitude = bits & 0x7fffffffu;
    const uint32_t normal = (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1)) >> 13;
    const uint32_t subnormal = nox_bits(nox_float(magnitude) + 0.5f) - 0x3f000000u; /* the addition rounds at 2^-24 */
    const uint32_t huge = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
    return (uint16_t)((magnitude < 0x38800000u ? subnormal : magnitude < 0x47800000u ? normal : huge) | (bits >> 16 & 0x8000u));
}

/* More float32 functions that vectorise, to the error of those in math.h: pow, and those of angles.
 *
 * They need vectors that can round and divide quickly. Other processors are better served by libm. */

#if defined(__SSE4_1__) || defined(__aarch64__)

#if defined(__FMA__) || defined(__aarch64__)
#define nox_fmad __builtin_fma
#else
#define nox_fmad(a, b, c) ((a) * (b) + (c))
#endif

/* 2^(y * log2 |x|), in double, so that a result which a float can hold is exact. */
NOX_INLINE float nox_powf(float x, float y) {
    const float a = __builtin_fabsf(x);
    const nox_parts parts = nox_split_float(a);
    const double s = (parts.mantissa - 1.0) / (parts.mantissa + 1.0), u = s * s;
    double p = nox_fmad(nox_fmad(nox_fmad(1.0 / 13, u, 1.0 / 11), u, 1.0 / 9), u, 1.0 / 7);
    p = nox_fmad(nox_fmad(nox_fmad(p, u, 1.0 / 5), u, 1.0 / 3), u, 1.0);
    const float exponent = a == 0.0f ? -NOX_INF : a < NOX_INF ? parts.exponent : a;
    const double power = nox_at_mostd(nox_at_leastd(y * nox_fmad(p * s, 2.8853900817779268, exponent), -160.0), 130.0);
    const double shifter = 0x1.8p52 + 1023, shifted = power + shifter, r = (power - (shifted - shifter)) * 0.6931471805599453;
    double e = nox_fmad(nox_fmad(nox_fmad(1.0 / 362880, r, 1.0 / 40320), r, 1.0 / 5040), r, 1.0 / 720);
    e = nox_fmad(nox_fmad(nox_fmad(e, r, 1.0 / 120), r, 1.0 / 24), r, 1.0 / 6);
    e = nox_fmad(nox_fmad(nox_fmad(e, r, 0.5), r, 1.0), r, 1.0);
    const float size = (float)(e * NOX_BITCAST(uint64_t, double, NOX_BITCAST(double, uint64_t, shifted) << 52));
    const bool is_whole = __builtin_rintf(y) == y, is_odd = is_whole & (__builtin_rintf(0.5f * y) != 0.5f * y);
    const bool is_one = (y == 0.0f) | (x == 1.0f) | ((x == -1.0f) & (__builtin_fabsf(y) == NOX_INF));
    const bool is_complex = (x < 0.0f) & (a < NOX_INF) & !is_whole;
    return nox_wheref(is_one, 1.0f, nox_wheref(is_complex, NOX_NAN, nox_wheref(is_odd, __builtin_copysignf(size, x), size)));
}

/* x / 2 pi, less whole turns, for any x. The first five parts of 1 / 2 pi have 29 bits, so their products are exact. */
NOX_INLINE double nox_turns(float x) {
#define NOX_FRACTION(part) (x * part - __builtin_rint(x * part))
    const double coarse = NOX_FRACTION(0x1.45f306dp-3) + NOX_FRACTION(0x1.9391054p-32) + NOX_FRACTION(0x1.4fe13abp-61);
    return coarse + NOX_FRACTION(0x1.d1f534dp-90) + nox_fmad(x, 0x1.5993c439041fep-150, NOX_FRACTION(0x1.b81b6c5p-119));
#undef NOX_FRACTION
}

NOX_INLINE double nox_sine_of_turns(double turns) {
    const double shifter = 0x1.8p52, shifted = nox_fmad(turns, 2.0, shifter); /* its last bit counts the half turns */
    const double r = nox_fmad(shifted - shifter, -0.5, turns) * 6.283185307179586, u = r * r;
    double p = nox_fmad(nox_fmad(1.0 / 6227020800, u, -1.0 / 39916800), u, 1.0 / 362880);
    p = nox_fmad(nox_fmad(nox_fmad(p, u, -1.0 / 5040), u, 1.0 / 120), u, -1.0 / 6);
    const uint64_t sign = NOX_BITCAST(double, uint64_t, shifted) << 63;
    return NOX_BITCAST(uint64_t, double, NOX_BITCAST(double, uint64_t, nox_fmad(p * u, r, r)) ^ sign);
}

/* An odd function of x, from its value at |x|. That keeps the sign of a zero. */
NOX_INLINE float nox_odd(double value, float x) { return nox_float(nox_bits((float)value) ^ (nox_bits(x) & 1u << 31)); }

NOX_INLINE float nox_sinf(float x) { return nox_odd(nox_sine_of_turns(nox_turns(__builtin_fabsf(x))), x); }
NOX_INLINE float nox_cosf(float x) { return (float)nox_sine_of_turns(nox_turns(__builtin_fabsf(x)) + 0.25); }

NOX_INLINE float nox_tanf(float x) {
    const double turns = nox_turns(__builtin_fabsf(x));
    return nox_odd(nox_sine_of_turns(turns) / nox_sine_of_turns(turns + 0.25), x);
}

NOX_INLINE float nox_atan2f(float y, float x) {
    const float a = __builtin_fabsf(y), b = __builtin_fabsf(x), ratio = nox_minf(a, b) / nox_maxf(a, b);
    const float t = nox_wheref(a == b, nox_wheref(a == 0.0f, 0.0f, 1.0f), ratio);
    const bool is_steep = t > 0.4142135f; /* the series is then taken around pi / 4 */
    const float s = nox_wheref(is_steep, (t - 1.0f) / (t + 1.0f), t), u = s * s;
    float p = nox_fma(nox_fma(nox_fma(1.0f / 17, u, -1.0f / 15), u, 1.0f / 13), u, -1.0f / 11);
    p = nox_fma(nox_fma(nox_fma(nox_fma(p, u, 1.0f / 9), u, -1.0f / 7), u, 1.0f / 5), u, -1.0f / 3);
    const float octant = nox_fma(p * u, s, s) + nox_wheref(is_steep, 0.7853981634f, 0.0f);
    const float quadrant = nox_wheref(a > b, 1.570796327f - octant, octant);
    return __builtin_copysignf(nox_wheref(nox_bits(x) >> 31, 3.141592654f - quadrant, quadrant), y);
}

NOX_INLINE float nox_atanf(float x) { return nox_atan2f(x, 1.0f); }
NOX_INLINE float nox_asinf(float x) { return nox_atan2f(x, __builtin_sqrtf((1.0f - x) * (1.0f + x))); }
NOX_INLINE float nox_acosf(float x) { return nox_atan2f(__builtin_sqrtf((1.0f - x) * (1.0f + x)), x); }

#else
#define nox_powf __builtin_powf
#define nox_sinf __builtin_sinf
#define nox_cosf __builtin_cosf
#define nox_tanf __builtin_tanf
#define nox_atan2f __builtin_atan2f
#define nox_atanf __builtin_atanf
#define nox_asinf __builtin_asinf
#define nox_acosf __builtin_acosf
#endif

/* The register-tiled microkernel behind matmul, conv and attention. Its sizes come from codegen/c/toolchain.py. */

#define NOX_TILE_COLUMNS (NOX_LANES * NOX_VECTORS)

/* A panel of weights `(value - zero) * scale`, with `width` columns. A column's unsigned values of `bits` bits fill one
 * 32-bit word for 32 / bits lines, the first lowest. Each `block` lines share a line of `scales` and one of `zeros`.
 * With 16 bits the values are floats, in plain lines, and have neither. */
typedef struct {
    const uint8_t *words;
    int bits;
    int64_t block;
    const void *scales;
    const uint8_t *zeros; /* null if they all are `zero` */
    int zero;
    bool is_bfloat16; /* the scales, or else they are float32; with 16 bits the values, or else they are float16 */
    float *decoded; /* room for NOX_DECODED_FLOATS, or in a blockwise matmul for NOX_ROW_BLOCK / 4 + 2 lines a block */
} nox_quantised_panel;

/* sums[r][c] = the sum over t < taps and k < k_size of rows[t * row_count + r][k * step] * panel[t * k_size + k][c].
 *
 * Rows are reached through pointers, so a conv needs no copy of its windows: each tap points into the input, or at
 * zeros. `panel` and `sums` have `width` floats to a line; `columns` is rounded up to whole vectors, which must fit. */
typedef struct nox_matmul {
    const float *const *rows;
    int64_t row_count, taps, k_size, step;
    const float *panel;
    int64_t width, columns;
    float *sums;
    bool resume;   /* add to what `sums` holds */
    bool prefetch; /* what follows the panel in memory comes next, and is probably not in the cache */
    const nox_quantised_panel *quantised; /* in place of `panel` */
    double *totals;         /* as many as `sums`, where there may be more than NOX_LONG_SUM terms; not with `resume` */
    void (*decode)(const struct nox_matmul *, int64_t first, int64_t count, float *target); /* `nox_multiply_quantised` sets it */
    const void *ahead; /* what to prefetch instead, unless it has no bytes; it need not be valid memory */
    int64_t ahead_bytes;
} nox_matmul;

NOX_KERNEL void nox_multiply(const nox_matmul *matmul);

/* The same, with `quantised`. */
NOX_KERNEL void nox_multiply_quantised(const nox_matmul *matmul);

/* Writes `count` lines of the matmul's quantised panel as floats. */
NOX_KERNEL void nox_decode(const nox_matmul *matmul, int64_t first, int64_t count, float *target);

/* Adds the sums to the totals, or starts the totals with them. The sums then hold the totals, rounded. */
NOX_INLINE void nox_add_to_totals(float *sums, double *totals, int64_t row_count, int64_t width, int64_t columns, bool resume) {
    for (int64_t line = 0; line < row_count * width; line += width)
#pragma omp simd
        for (int64_t at = line; at < line + columns; at++) sums[at] = (float)(totals[at] = (resume ? totals[at] : 0) + sums[at]);
}

#if NOX_SIGNED_ACTIVATIONS
#define NOX_CODE int8_t
#else
#define NOX_CODE uint8_t
#endif

/* What the processor has beyond the architecture that the code was built for, as a set of these bits: instructions for
 * dot products, and adders that work while the multipliers do. Asking is slow, above all in a virtual machine, so the
 * host asks once and keeps the answer in each `nox_team`. With 0, none is used. */
enum { NOX_AVX_VNNI = 1, NOX_AVX512_VNNI = 2, NOX_NEON_DOT = 4, NOX_BFLOAT16_DOT = 8, NOX_SPARE_ADDERS = 16 };

#if defined(__x86_64__)
typedef struct { uint32_t a, b, c, d; } nox_cpu_leaf;

NOX_INLINE nox_cpu_leaf nox_cpuid(uint32_t leaf, uint32_t subleaf) {
    nox_cpu_leaf found;
    __asm__ volatile("cpuid" : "=a"(found.a), "=b"(found.b), "=c"(found.c), "=d"(found.d) : "0"(leaf), "2"(subleaf));
    return found;
}

NOX_INLINE int nox_traits(void) {
    const nox_cpu_leaf maker = nox_cpuid(0, 0);
    if (maker.a < 7) return 0;
    const nox_cpu_leaf features = nox_cpuid(7, 0);
    const uint32_t more = features.a >= 1 ? nox_cpuid(7, 1).a : 0, family = 15 + (nox_cpuid(1, 0).a >> 20 & 255);
    const bool is_recent_amd = maker.b == 0x68747541 /* "Auth" */ && family >= 26;
    return (features.c >> 11 & 1 ? NOX_AVX512_VNNI : 0) | (more >> 4 & 1 ? NOX_AVX_VNNI : 0) | (more >> 5 & 1 ? NOX_BFLOAT16_DOT : 0) |
           (is_recent_amd ? NOX_SPARE_ADDERS : 0);
}
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
NOX_INLINE int nox_traits(void) { return NOX_NEON_DOT; }
#elif defined(__aarch64__) && defined(__linux__)
unsigned long getauxval(unsigned long type);

NOX_INLINE int nox_traits(void) { return getauxval(16 /* AT_HWCAP */) >> 20 & 1 ? NOX_NEON_DOT : 0; }
#else
NOX_INLINE int nox_traits(void) { return 0; }
#endif

/* `nox_matmul`, exactly, for 8-bit integers. `k_size` is a multiple of 4, and a column has four weights in each line. */
typedef struct {
    const NOX_CODE *const *rows;
    int64_t row_count, taps, k_size;
    const int8_t *panel;
    int64_t width, columns;
    int32_t *sums;
    bool pairs_fit; /* no two neighbouring products can leave 16 bits */
} nox_integer_matmul;

NOX_KERNEL void nox_multiply_integers(const nox_integer_matmul *matmul, int traits);

/* `nox_multiply` where each float of the rows and of the panel stands for two neighbours along K, in bfloat16. */
NOX_KERNEL void nox_multiply_bfloat16(const nox_matmul *matmul, int traits);

/* Consecutive elements of a row, as `values * scale`. `sum` is that of the values. */
typedef struct {
    int8_t values[NOX_ROW_BLOCK];
    float scale, sum;
} nox_row_block;

/* Quantises rows for weights of `bits` bits. `blocks` has room for whole tiles of rows. */
NOX_KERNEL void nox_quantise_rows(const float *const *rows, int64_t row_count, int64_t k_size, int bits, nox_row_block *blocks);

/* Those rows times a panel whose lines, and whose blocks of lines, are multiples of NOX_ROW_BLOCK. `sums` has room for
 * whole tiles of rows. */
typedef struct {
    nox_row_block *blocks;
    int64_t row_count, k_size;
    const nox_quantised_panel *panel;
    int64_t width;
    float *sums;
} nox_blockwise_matmul;

NOX_KERNEL void nox_multiply_blockwise(const nox_blockwise_matmul *matmul, int traits);

/* target[c * target_stride + r] = source[r * source_stride + c] */
NOX_KERNEL void nox_transpose(const float *source, int64_t source_stride, int64_t rows, int64_t columns, float *target,
                              int64_t target_stride);

/* About how many bytes apart these rows of `k_size` floats lie. Some may be padding, and so lie anywhere. */
NOX_INLINE int64_t nox_row_step(const float *const *rows, int64_t count, int64_t k_size) {
    const uintptr_t step = count < 4 ? 0 : (uintptr_t)rows[count / 2 + 1] - (uintptr_t)rows[count / 2];
    return step > 0 && step <= (uintptr_t)k_size * 16 ? (int64_t)step : k_size * 4;
}

/* Into how many blocks to cut the rows: none longer than `most_rows`, and so that the busiest thread has the least to do.
 * A task costs its tiles, and about one more for fetching its weights. */
NOX_INLINE int64_t nox_row_blocks(int64_t rows, int64_t most_rows, int64_t tasks_per_block, int workers) {
    const int64_t tiles = nox_ceil_div(rows, NOX_TILE_ROWS), fewest = nox_ceil_div(tiles, most_rows / NOX_TILE_ROWS);
    int64_t best = fewest, least_cost = INT64_MAX;
    for (int64_t blocks = fewest; workers > 1 && blocks <= tiles && blocks * tasks_per_block < 16 * workers; blocks++) {
        const int64_t cost = nox_ceil_div(blocks * tasks_per_block, workers) * (nox_ceil_div(tiles, blocks) + 1);
        if (cost < least_cost) best = blocks, least_cost = cost;
        if (blocks * tasks_per_block % workers == 0) break;
    }
    return best;
}

NOX_INLINE int64_t nox_block_start(int64_t rows, int64_t blocks, int64_t block) {
    return nox_min(rows, nox_ceil_div(rows, NOX_TILE_ROWS) * block / blocks * NOX_TILE_ROWS);
}

/* Matmuls by Winograd's inner product (1968), for processors whose adders would otherwise idle beside their multipliers.
 *
 *     x0 y0 + x1 y1 = (x0 + y1)(x1 + y0) - x0 x1 - y0 y1
 *
 * The last two products belong to the row and to the column alone. So two of each three lines form a pair, and three
 * terms take two multiplications and two additions. Every other pair has minus signs, so that
 * rows of one sign do not pile up a large sum that cancels. codegen/c/inner_products.py gives the limits on rounding. */

enum { NOX_PAIR_GROUP = 6 }; /* lines; the rest of K has no pairs */

/* A block of rows. Those that suit the method come first, scaled to the size of the weights. */
typedef struct {
    int64_t paired;           /* how many suit it */
    float *packed;            /* [chunks of K][rows + NOX_TILE_ROWS][NOX_PAIRED_LINES] */
    float *products, *scales; /* of each packed row: the sum over its own pairs, and the factor that undoes its scaling */
    int32_t *places;          /* where each given row has gone */
    const float **others;     /* the pointers of the other rows */
    float *joined;            /* room for K + 16 floats */
} nox_paired_rows;

/* From `pointers` as in `nox_matmul`. `sizes` has that of the weights, 16 times, and then each line's share of its square. */
NOX_KERNEL void nox_pair_rows(nox_paired_rows *rows, const float *const *pointers, int64_t count, int64_t taps, int64_t length,
                              const float *sizes);

typedef enum { NOX_UNPAIRED, NOX_PAIRED, NOX_PAIRED_SCALED } nox_panel_kind;

/* `nox_multiply` with the sums in the order of `places`, and room for NOX_TILE_ROWS more. It returns false, and does
 * nothing, if the panel or all rows are unsuited. `table` has three lines: each column's sum over its own pairs, its scale,
 * and a `nox_panel_kind`. `room` holds NOX_PAIRED_LINES lines. The panel is a tile wide, or one vector less. */
NOX_KERNEL bool nox_multiply_paired(const nox_matmul *p, const nox_paired_rows *rows, const float *table, float *room);

/* Matmuls that read their weights where they lie: in a plain matrix, or in the panels of its transpose. */

/* Weights [k_size, columns]. With a `run` of 0, line k begins at `floats[k * stride]`. Otherwise each column is cut into runs
 * of that many lines, a whole number of vectors: run i of column n begins at `floats[i * run_stride + n * stride]`. */
typedef struct {
    const float *floats;
    int64_t k_size, columns, stride, run, run_stride;
    int64_t chunk_lines; /* a multiple of `run` */
    /* In place of `floats`, the first panel of the transpose. The panels' words lie `run_stride` bytes apart, and their
     * scales `scale_stride` elements. `decoded` has room for one run of a chunk's columns. */
    const nox_quantised_panel *quantised;
    int64_t scale_stride;
    void (*decode)(const nox_matmul *, int64_t first, int64_t count, float *target);
} nox_weights;

typedef struct {
    const char *piece;
    int64_t pieces, piece_bytes, stride_bytes, done_bytes, per_tile;
} nox_prefetches;

/* `k_size` lines from `first` of `columns` columns from `begin`, which `row_count` rows will meet. */
typedef struct {
    const nox_weights *weights;
    int64_t first, k_size, begin, columns, row_count;
    float *room;   /* for `chunk_lines` lines of `width` floats */
    int64_t width; /* of a line of sums: whole vectors, and at least `columns` */
    bool resume;   /* add to what the sums hold */
    nox_prefetches ahead;
} nox_chunk;

/* Brings the chunk into its room, in the form that suits so many rows. */
NOX_KERNEL void nox_stage(nox_chunk *chunk);

/* Up to a tile of those rows times the staged chunk. `sums` has room for a whole tile. */
NOX_KERNEL void nox_multiply_chunk(nox_chunk *chunk, const float *const *rows, int64_t height, float *sums);

/* The microkernel of a matmul that sums over the outer axis of both operands. */

/* sums[r][c] = the sum over k < k_size of left[k][r] * right[k][c].
 *
 * The rows of `left` lie in strips of NOX_TILE_ROWS. `columns` is rounded up to whole vectors, which must fit. */
typedef struct {
    const float *left, *right;
    int64_t left_step, right_step; /* from one k to the next */
    int64_t strip_step;
    int64_t k_size, rows, columns;
    float *sums;
    int64_t width; /* of a line of `sums` */
    bool resume;   /* add to what `sums` holds */
} nox_outer_products;

NOX_KERNEL void nox_sum_outer_products(const nox_outer_products *products);

/* Copies `rows` elements of each of `k_size` lines into strips, each of which is dense. */
NOX_KERNEL void nox_pack_strips(const float *const *sources, int64_t k_size, int64_t rows, float *strips);

/* Fills each of `k_size` lines with `length` elements of each of its `taps` sources, and with zeros to a whole vector. */
NOX_KERNEL void nox_pack_lines(const float *const *sources, int64_t k_size, int64_t taps, int64_t length, float *lines, int64_t width);

typedef struct { int64_t down, across; } nox_grid;

/* Into how many blocks to cut a result of `rows` by `units` of columns: none too large, and so that the threads get equal
 * shares. Each block packs its own operands, so the nearer to a square the better. */
NOX_INLINE nox_grid nox_result_blocks(int64_t rows, int64_t most_rows, int64_t units, int64_t most_units, int64_t unit_columns,
                                      int64_t stacked, int workers) {
    const int64_t strips = nox_ceil_div(rows, NOX_TILE_ROWS);
    nox_grid grid = {nox_ceil_div(strips, most_rows / NOX_TILE_ROWS), nox_ceil_div(units, most_units)};
    while (stacked * grid.down * grid.across % workers && stacked * grid.down * grid.across < 8 * workers) {
        const bool can_cut_rows = grid.down * 2 < strips, can_cut_columns = grid.across < units;
        if (can_cut_rows && (!can_cut_columns || rows * grid.across > units * unit_columns * grid.down)) grid.down++;
        else if (can_cut_columns) grid.across++;
        else break;
    }
    return grid;
}

/* Winograd's transforms for a 3 by 3 conv, on square tiles of 2 or 4 `outputs`. A tile has (outputs + 2)^2 points, and each
 * point a plane of its own. Counts of channels are multiples of NOX_LANES. */

/* A tile's outputs. `place` counts it within its block. */
typedef struct {
    int64_t image, top, left;
    int height, breadth, place;
} nox_tile;

/* The last point along an axis serves only a tile's last output. So as many tiles as possible are one output short. */
NOX_INLINE nox_tile nox_tile_at(int outputs, int64_t height, int64_t breadth, int64_t tile) {
    const int64_t down = nox_ceil_div(height, outputs), across = nox_ceil_div(breadth, outputs), y = tile / across % down, x = tile % across;
    const int64_t tall = nox_max(height - (outputs - 1) * down, 0), wide = nox_max(breadth - (outputs - 1) * across, 0);
    const int64_t top = (outputs - 1) * y + nox_min(y, tall), left = (outputs - 1) * x + nox_min(x, wide);
    return (nox_tile){tile / across / down, top, left, nox_min(outputs - (y >= tall), height - top), nox_min(outputs - (x >= wide), breadth - left), 0};
}

/* The tiles from `first` to `last`, sorted so that those which need a point are neighbours. They are of four kinds: of full
 * height alone, of full height and breadth, of full breadth alone, and of neither. `ends` tells where each kind ends. */
NOX_KERNEL void nox_sort_tiles(int outputs, int64_t height, int64_t breadth, int64_t first, int64_t last, nox_tile *tiles, int64_t *ends);

NOX_INLINE nox_range nox_tiles_at_point(int outputs, int64_t point, const int64_t *ends) {
    const bool needs_height = point / (outputs + 2) == outputs + 1, needs_breadth = point % (outputs + 2) == outputs + 1;
    return (nox_range){needs_breadth ? ends[0] : 0, ends[needs_height ? 1 : needs_breadth ? 2 : 3]};
}

/* The two transforms of one tile: from its input pixels to the planes, and from the planes of products to its outputs^2
 * pixels, which lie `width` floats apart.
 *
 * The transforms mix all pixels of a tile, so a pixel that is far larger than the rest, or not finite, would spoil outputs
 * whose window does not hold it. The first says whether the tile's first `height` by `breadth` outputs are safe from that. */
NOX_KERNEL bool nox_winograd_spread(int outputs, int height, int breadth, const float *const *pixels, int64_t channels, float *planes,
                                    int64_t plane_stride);
NOX_KERNEL void nox_winograd_gather(int outputs, const float *planes, int64_t plane_stride, int64_t columns, float *pixels, int64_t width);

/* A panel of filters, where they lie. The nine taps of one channel of one filter are contiguous. */
typedef struct {
    const float *taps;
    int64_t channel_step, filter_step, count;
    int64_t width; /* of a line that is made of them: whole vectors, and at least `count` */
    bool is_flipped; /* the last tap comes first */
} nox_filters;

/* Gives each plane a line for each of `channels` channels from `first`. `squares` is a line for each tap, which sums its
 * squares from channel 0 on. */
NOX_KERNEL void nox_winograd_filters(int outputs, const nox_filters *filters, int64_t first, int64_t channels, float *planes,
                                     int64_t plane_stride, float *squares);

/* Whether all taps are finite, and none is so large that it would spoil an output for which it meets padding. */
NOX_KERNEL bool nox_filters_are_even(const nox_filters *filters, const float *squares);

/* The panel of the direct sum. */
NOX_KERNEL void nox_pack_filters(const nox_filters *filters, int64_t channels, float *panel);

/* For the gradient of the filters, the transposes of two transforms. The first is from the gradients of a tile's outputs to
 * the planes, and says whether those are finite. The second is from the planes to nine taps for each channel. */
NOX_KERNEL bool nox_winograd_spread_gradient(int outputs, const float *const *pixels, int64_t channels, float *planes, int64_t plane_stride);
NOX_KERNEL void nox_winograd_gather_taps(int outputs, const float *planes, int64_t plane_stride, int64_t channels, float *taps);

/* The direct sum for one tile: adds to `sums[filter][tap][channel]`, from the gradients of its outputs and its input pixels. */
NOX_KERNEL void nox_add_tile_gradient(int outputs, int height, int breadth, const float *const *gradients, int64_t filters,
                                      const float *const *pixels, int64_t channels, double *sums);

/* A depthwise conv with many taps works on a dense copy of a patch of its input, NOX_PATCH_CHANNELS channels at a time. */

/* sums[p][c] = the sum over t < taps of patch[offsets[t] + p * step + c] * weights[t][c], for p < NOX_STRIP. */
NOX_KERNEL void nox_depthwise_strip(const float *patch, const int32_t *offsets, int64_t taps, int64_t step, const float *weights, float *sums);

/* The parts of attention. Keys and values are read where they lie, in any of three types. */

typedef enum { NOX_FLOAT32, NOX_FLOAT16, NOX_BFLOAT16 } nox_row_type;

/* Evenly spaced rows of `width` elements. */
typedef struct {
    const char *start;
    int64_t stride_bytes, width;
    nox_row_type type;
} nox_rows;

NOX_INLINE nox_rows nox_rows_from(nox_rows rows, int64_t first) {
    rows.start += first * rows.stride_bytes;
    return rows;
}

/* Into how many parts to cut the keys of each group of heads. It does not depend on the threads, so no result does.
 * Each part has a fixed cost, so their number grows with the root of the keys: there are two from `least_keys` on. */
NOX_INLINE int64_t nox_key_parts(int64_t groups, int64_t keys, int64_t least_keys, int64_t most_parts, int64_t most_tasks) {
    int64_t parts = 1;
    while (2 * parts <= most_parts && 2 * parts * groups <= most_tasks && parts * parts * least_keys <= keys) parts *= 2;
    return parts;
}

/* The length of about equal blocks, each of which can so prefetch the whole next one. */
NOX_INLINE int64_t nox_key_step(nox_range keys) {
    const int64_t vectors = nox_ceil_div(keys.end - keys.begin, NOX_LANES);
    return nox_ceil_div(vectors, nox_max(nox_ceil_div(vectors, NOX_KEY_BLOCK / NOX_LANES), 1)) * NOX_LANES;
}

/* exp(x) for an x that is NaN or at most 0. Its relative error grows as the weight falls, by 6e-8 times -x. */
NOX_INLINE float nox_softmax_weight(float x) { return nox_exp2_above(x * 1.442695041f, -125.0f); }

/* Whether all elements of these rows are finite and under 2^40 in size, so that no score of them passes 2^89. */
NOX_KERNEL bool nox_are_moderate(nox_rows rows, nox_range range);

/* Copies rows side by side, as floats. */
NOX_KERNEL void nox_widen_rows(nox_rows rows, int64_t count, float *target);

/* scores[q][i] = queries[q] . keys[i], with NOX_KEY_BLOCK scores to a line. As many rows of `next` are prefetched. */
NOX_KERNEL void nox_multiply_keys(const float *const *queries, int64_t query_count, nox_rows keys, int64_t count, float *scores,
                                  nox_rows next);

/* One block of a running softmax, for NOX_LANES queries side by side. The scores become their exponentials, relative
 * to the new `peak`. `decay` is what the earlier blocks' results must be scaled by; `total` already is. */
NOX_KERNEL void nox_softmax_step(float *scores, int64_t stride, int64_t keys, float *peak, double *total, float *decay);

/* `nox_softmax_step` for one query, whose scores lie side by side as `nox_multiply_keys` left them. Returns the decay. */
NOX_KERNEL float nox_softmax_row(float *scores, int64_t count, float *peak, double *total);

/* sums[q] = sums[q] * decay[q] + the sum over i of weights[q][i] * values[i]. As many rows of `next` are prefetched. */
NOX_KERNEL void nox_multiply_values(const float *weights, int64_t query_count, nox_rows values, int64_t count, const float *decay,
                                    double *sums, nox_rows next);

/* Adds up what the parts of one query's keys gave: each `width` sums, their total and their peak. Returns the total. */
NOX_KERNEL float nox_merge_parts(const float *partials, int64_t parts, int64_t width, float *sums);

/* The parts of attention's gradient. `block` is how many queries the kernel takes at a time. That suits the best of the
 * module's architectures, so it may be more than this one's tile is wide. */

NOX_INLINE float nox_dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
#pragma omp simd reduction(+:sum)
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

/* Lays at most `block` dense rows out for `nox_multiply` twice, padded with zeros to whole vectors: as the
 * columns of one panel, and as lines of as many panels as their width needs. */
NOX_KERNEL void nox_pack_both_ways(int block, const float *rows, int64_t count, int64_t width, float *transposed, float *panels, int64_t panel_stride);

/* For NOX_LANES queries side by side, turns scores into weights, and the gradients of the weights into those of the scores.
 * `mean` is the weighted mean of the former. `factors` are dropout's, or null; they and `slopes` have `block` to a line. */
NOX_KERNEL void nox_softmax_slopes(int block, float *scores, int64_t stride, float *slopes, const float *factors, int64_t keys, const float *shift,
                                   const float *inverse, const float *mean);

/* target[key][d] += the sum over `queries` of lines[key][query] * the query's line of `panels`, for at most NOX_GRADIENT_KEYS keys.
 * `sums` is room for `block` floats for each key. */
NOX_KERNEL void nox_add_to_keys(int block, const float *lines, int64_t line_stride, int64_t keys, nox_range queries, const float *panels,
                                int64_t panel_stride, int64_t width, float *target, int64_t target_stride, float *sums);

/* Ragged batches. Every thread walks all the segments twice: to add up their work, and to do its share of it. */

/* The segment after `before`, which ends at `offset`. Whatever the offsets, segments lie in turn within `total` rows. */
NOX_INLINE nox_range nox_next_segment(nox_range before, int64_t offset, int64_t total) {
    return (nox_range){before.end, nox_min(nox_max(offset, before.end), total)};
}

/* This thread's part of the next `tasks`, each of a positive `cost`: those that begin within its share of the work.
 * `share` counts from the first of these tasks, and afterwards from the end of the last. */
NOX_INLINE nox_range nox_take(nox_range *share, int64_t tasks, int64_t cost) {
    const int64_t work = tasks * cost, begin = nox_max(share->begin, 0), end = nox_min(share->end, work);
    share->begin -= work, share->end -= work;
    return begin < end ? (nox_range){nox_ceil_div(begin, cost), nox_ceil_div(end, cost)} : (nox_range){0, 0};
}

/* Roughly the cycles of one block of queries of a segment's attention, on average. `head_dim` is a key's and a value's. */
NOX_INLINE int64_t nox_block_cycles(nox_range queries, nox_range keys, int64_t width, int64_t head_dim) {
    const int64_t count = queries.end - queries.begin, blocks = nox_max(nox_ceil_div(count, width), 1);
    return 200 + nox_ceil_div(count, NOX_LANES) * (keys.end - keys.begin + 8) * (head_dim + 24) / (2 * blocks);
}

/* A stable sort of unsigned keys, and the keys that order as numbers do. */

typedef struct { uint64_t key; int64_t position; } __attribute__((may_alias)) nox_entry;

NOX_INLINE uint64_t nox_key_unsigned(uint64_t x) { return x; }
NOX_INLINE uint64_t nox_key_signed(int64_t x) { return (uint64_t)x ^ 1ull << 63; }

/* Adding 0 makes -0 equal to 0. Every NaN gets the greatest key. */
NOX_INLINE uint64_t nox_key_float(float x) {
    const uint32_t bits = nox_bits(x + 0.0f);
    return x != x ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1u << 31;
}

NOX_INLINE uint64_t nox_key_double(double x) {
    const uint64_t bits = NOX_BITCAST(double, uint64_t, x + 0.0);
    return x != x ? UINT64_MAX : bits >> 63 ? ~bits : bits | 1ull << 63;
}

/* Sorts by insertion or, byte by byte, by counting. Returns whichever of the two arrays holds the result. */
static NOX_UNUSED nox_entry *nox_sort(nox_entry *entries, nox_entry *spare, int64_t count) {
    if (count <= 48) {
        for (int64_t i = 1, j; i < count; i++) {
            const nox_entry entry = entries[i];
            for (j = i; j > 0 && entries[j - 1].key > entry.key; j--) entries[j] = entries[j - 1];
            entries[j] = entry;
        }
        return entries;
    }
    uint64_t differing = 0;
    for (int64_t i = 0; i < count; i++) differing |= entries[i].key ^ entries[0].key;
    for (int shift = 0; shift < 64; shift += 8) {
        if (!(differing >> shift & 255)) continue;
        int64_t starts[257] = {0};
        for (int64_t i = 0; i < count; i++) starts[(entries[i].key >> shift & 255) + 1]++;
        for (int digit = 1; digit < 256; digit++) starts[digit] += starts[digit - 1];
        for (int64_t i = 0; i < count; i++) spare[starts[entries[i].key >> shift & 255]++] = entries[i];
        nox_entry *const sorted = spare;
        spare = entries, entries = sorted;
    }
    return entries;
}

/* The candidates for the first `wanted` places of a sort. Whenever there are too many, the worse ones are dropped. */
typedef struct { nox_entry *entries, *spare; int64_t wanted, held; uint64_t worst; } nox_selection;

NOX_INLINE nox_selection nox_select(nox_entry *entries, nox_entry *spare, int64_t wanted) {
    return (nox_selection){entries, spare, nox_max(wanted, 1), 0, UINT64_MAX};
}

/* An entry that ties with the worst is taken, and loses to it in the next sort, which is stable. */
NOX_INLINE void nox_offer(nox_selection *best, nox_entry entry) {
    if (__builtin_expect(entry.key > best->worst, 1)) return;
    best->entries[best->held++] = entry;
    if (best->held < 2 * best->wanted + 64) return;
    const nox_entry *const sorted = nox_sort(best->entries, best->spare, best->held);
    for (int64_t i = 0; i < best->wanted; i++) best->entries[i] = sorted[i];
    best->held = best->wanted, best->worst = sorted[best->wanted - 1].key;
}

/* With debug=True every access is checked against its buffer. A stray one is redirected, and noted for the host. */

extern _Thread_local int64_t nox_stray[2] __attribute__((visibility("hidden"))); /* whether there was one, and its offset */

NOX_INLINE int64_t nox_checked_span(int64_t offset, int64_t count, int64_t size) {
    if (count == 0 || (offset >= 0 && offset + count <= size)) return offset;
    if (!nox_stray[0]) nox_stray[0] = 1, nox_stray[1] = offset < 0 ? offset : offset + count - 1;
    return 0;
}

NOX_INLINE int64_t nox_checked(int64_t offset, int64_t size) { return nox_checked_span(offset, 1, size); }
