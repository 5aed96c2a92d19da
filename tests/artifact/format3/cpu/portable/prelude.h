#define NOX_LANES 4
#define NOX_VECTORS 2
#define NOX_TILE_ROWS 6
#define NOX_SIGNED_CODES 0
#define NOX_GRAIN 16000
#define NOX_LONG_SUM 8192
#define NOX_DECODED_FLOATS 2048

/* What every generated C file starts with: the sharing of work among threads, and integer arithmetic that never traps. */

#include <stdbool.h>
#include <stdint.h>

#define NOX_INLINE static inline __attribute__((always_inline, unused))
#define NOX_ALIGNED __attribute__((aligned(64)))

/* Inlining a kernel, or cloning it for each caller's constants, would only compile it again. */
#if __has_attribute(noipa)
#define NOX_ONCE __attribute__((noipa))
#else
#define NOX_ONCE __attribute__((noinline))
#endif
#define NOX_KERNEL __attribute__((visibility("hidden"))) NOX_ONCE

typedef struct { int id, size; void *scratch; } nox_team; /* `scratch` is this thread's own, for arrays too large for its stack */
typedef struct { int64_t begin, end; } nox_range;

NOX_INLINE int64_t nox_min(int64_t a, int64_t b) { return a < b ? a : b; }
NOX_INLINE int64_t nox_max(int64_t a, int64_t b) { return a > b ? a : b; }
NOX_INLINE int64_t nox_floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }
NOX_INLINE int64_t nox_floor_mod(int64_t a, int64_t b) { return a % b + (a % b < 0 ? b : 0); }
NOX_INLINE int64_t nox_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

NOX_INLINE void *nox_scratch(nox_team team, int64_t offset) { return __builtin_assume_aligned((char *)team.scratch + offset, 64); }

/* How many threads are worth using for this much work: each should get NOX_GRAIN cycles. */
NOX_INLINE int nox_workers(nox_team team, int64_t cycles) { return (int)nox_max(1, nox_min(team.size, cycles / NOX_GRAIN)); }

/* This thread's part of `count` equal items that take `cycles` in all. */
NOX_INLINE nox_range nox_share(nox_team team, int64_t count, int64_t cycles) {
    const int workers = nox_workers(team, cycles);
    if (team.id >= workers) return (nox_range){0, 0};
    if (workers == 1) return (nox_range){0, count};
    return (nox_range){count * team.id / workers, count * (team.id + 1) / workers};
}

/* Hides a constant from gcc 12, which miscompiles three kinds of load. One whose mask is a constant can become a whole
 * load, which may fault. Masked ones of a constant stride can give wrong elements. Those of a constant backward stride
 * also read the gap behind their first element, which may fault. */
NOX_INLINE int64_t nox_unknown_zero(void) {
    int64_t zero = 0;
    __asm__("" : "+r"(zero));
    return zero;
}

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

/* float32 functions without branches or calls, so that the loops around them vectorise.
 *
 * exp, erf, tanh, log, expm1 and log1p are within a relative error of 6e-7, and treat NaN and infinity as libm does.
 * exp gives 0 where the result would be subnormal. The coefficients are minimax fits on the stated ranges. */

#if defined(__FMA__) || defined(__aarch64__)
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
NOX_INLINE double nox_maxd(double a, double b) { return (a > b) | (a != a) ? a : b; }
NOX_INLINE double nox_mind(double a, double b) { return (a < b) | (a != a) ? a : b; }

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
    return (x > -87.3f) & (x <= 88.72283f) ? y : saturated;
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

NOX_INLINE float nox_logf(float x) {
    const bool subnormal = x < 0x1p-126f;
    const uint32_t bits = nox_bits(x * (subnormal ? 0x1p24f : 1.0f));
    const int32_t exponent = (int32_t)(bits - 0x3f3504f3u) >> 23; /* leaves a mantissa between sqrt(1/2) and sqrt(2) */
    const float m = nox_float(bits - ((uint32_t)exponent << 23)), s = (m - 1.0f) / (m + 1.0f), u = s * s;
    const float series = nox_fma(nox_fma(nox_fma(2.0f / 9, u, 2.0f / 7), u, 2.0f / 5), u, 2.0f / 3);
    const float y = nox_fma((float)exponent - (subnormal ? 24.0f : 0.0f), 6.931471806e-1f, nox_fma(series * u, s, s + s));
    const float special = x == 0.0f ? -NOX_INF : x < 0.0f ? NOX_NAN : x;
    return (x > 0.0f) & (x < NOX_INF) ? y : special;
}

NOX_INLINE float nox_log1pf(float x) {
    const float sum = 1.0f + x, y = nox_logf(sum) * (x / (sum - 1.0f)); /* the ratio undoes the rounding of the sum */
    return (sum == 1.0f) | (x == NOX_INF) ? x : y;
}

/* erf and tanh are computed as 1 minus a small tail, because GELU adds 1 to them where they are near -1. */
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

NOX_INLINE float nox_tanhf(float x) {
    const float a = nox_at_mostf(__builtin_fabsf(x), 10.0f);
    const nox_power power = nox_split_exp(-2.0f * a);
    const float tail = nox_exp_plus(power, 0.0f), small = nox_exp_plus(power, -1.0f);
    const bool is_large = a > 0.55f;
    const float ratio = (is_large ? tail + tail : small) / (1.0f + tail);
    return __builtin_copysignf((is_large ? 1.0f : 0.0f) - ratio, x);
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

/* The register-tiled product behind matmul, conv and attention. Its sizes come from codegen/c/toolchain.py. */

#define NOX_TILE_COLUMNS (NOX_LANES * NOX_VECTORS)

/* A panel of weights `(code - zero) * scale`, with `width` columns. A column's unsigned codes of `bits` bits fill one
 * 32-bit word for 32 / bits lines, the first lowest. Each `block` lines share a line of `scales` and one of `zeros`. */
typedef struct {
    const uint8_t *words;
    int bits;
    int64_t block;
    const float *scales;
    const uint8_t *zeros; /* null if they all are `zero` */
    int zero;
    float *decoded; /* room for NOX_DECODED_FLOATS */
} nox_codes;

/* sums[r][c] = the sum over t < taps and k < depth of rows[t * row_count + r][k * step] * panel[t * depth + k][c].
 *
 * Rows are reached through pointers, so a conv needs no copy of its windows: each tap points into the input, or at
 * zeros. `panel` and `sums` have `width` floats to a line; `columns` is rounded up to whole vectors, which must fit. */
typedef struct {
    const float *const *rows;
    int64_t row_count, taps, depth, step;
    const float *panel;
    int64_t width, columns;
    float *sums;
    bool resume;   /* add to what `sums` holds */
    bool prefetch; /* what follows the panel in memory comes next, and is probably not in the cache */
    const nox_codes *codes; /* in place of `panel` */
    double *totals;         /* as many as `sums`, where there may be more than NOX_LONG_SUM terms; not with `resume` */
} nox_product;

NOX_KERNEL void nox_multiply(const nox_product *product);

#if NOX_SIGNED_CODES
#define NOX_CODE int8_t
#else
#define NOX_CODE uint8_t
#endif

/* The same, exactly, for 8-bit integers. `depth` is a multiple of 4, and a column has four weights in each line. */
typedef struct {
    const NOX_CODE *const *rows;
    int64_t row_count, taps, depth;
    const int8_t *panel;
    int64_t width, columns;
    int32_t *sums;
    bool pairs_fit; /* no two neighbouring products can leave 16 bits */
} nox_integer_product;

NOX_KERNEL void nox_multiply_integers(const nox_integer_product *product);

/* target[c * target_stride + r] = source[r * source_stride + c] */
NOX_KERNEL void nox_transpose(const float *source, int64_t source_stride, int64_t rows, int64_t columns, float *target,
                              int64_t target_stride);

/* Into how many blocks to cut the rows: none longer than `most_rows`, and so that the threads get equal shares. */
NOX_INLINE int64_t nox_row_blocks(int64_t rows, int64_t most_rows, int64_t tasks_per_block, int workers) {
    const int64_t tiles = nox_ceil_div(rows, NOX_TILE_ROWS);
    int64_t blocks = nox_ceil_div(tiles, most_rows / NOX_TILE_ROWS);
    while (blocks * tasks_per_block % workers && blocks * tasks_per_block < 16 * workers && blocks * 2 < tiles) blocks++;
    return blocks;
}

NOX_INLINE int64_t nox_block_start(int64_t rows, int64_t blocks, int64_t block) {
    return nox_min(rows, nox_ceil_div(rows, NOX_TILE_ROWS) * block / blocks * NOX_TILE_ROWS);
}

/* One block of a running softmax, for NOX_LANES queries side by side. The scores become their exponentials, relative
 * to the new `peak`. `decay` is what the earlier blocks' results must be scaled by; `total` already is. */
NOX_KERNEL void nox_softmax_step(float *scores, int64_t stride, int64_t keys, float *peak, double *total, float *decay);

/* Winograd's two transforms of one tile: from its (outputs + 2)^2 input pixels to as many planes, and from the planes
 * of products to its outputs^2 pixels, which lie `width` floats apart. `channels` is a multiple of NOX_LANES.
 *
 * The transforms mix all pixels of a tile, so a pixel that is far larger than the rest, or not finite, would spoil outputs
 * whose window does not hold it. The first says whether the tile's first `height` by `breadth` outputs are safe from that. */
NOX_KERNEL bool nox_winograd_spread(int outputs, int height, int breadth, const float *const *pixels, int64_t channels, float *planes,
                                    int64_t plane_stride);
NOX_KERNEL void nox_winograd_gather(int outputs, const float *planes, int64_t plane_stride, int64_t columns, float *pixels, int64_t width);

/* Attention for one query at a time, whose keys and values are reached through pointers and may lie far apart. */

/* scores[i] = query . keys[i]. The values are only prefetched. `scores` has room for a whole number of vectors. */
NOX_KERNEL void nox_multiply_keys(const float *query, const float *const *keys, const float *const *values, int64_t count,
                                  int64_t depth, int64_t value_depth, float *scores);

/* `nox_softmax_step` for one query, whose scores lie side by side as `nox_multiply_keys` left them. Returns the decay. */
NOX_KERNEL float nox_softmax_row(float *scores, int64_t count, float *peak, double *total);

/* sums = sums * decay + the sum over i of weights[i] * values[i] */
NOX_KERNEL void nox_multiply_values(const float *weights, const float *const *values, int64_t count, int64_t depth, float decay,
                                    double *sums);

NOX_INLINE bool nox_all_finite(const float *row, int64_t count) {
    int found = 0;
#pragma omp simd reduction(|:found)
    for (int64_t i = 0; i < count; i++) found |= !(__builtin_fabsf(row[i]) < NOX_INF);
    return !found;
}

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

/* Roughly the cycles of one block of queries of a segment's attention, on average. `depth` is a key's and a value's. */
NOX_INLINE int64_t nox_block_cycles(nox_range queries, nox_range keys, int64_t width, int64_t depth) {
    const int64_t count = queries.end - queries.begin, blocks = nox_max(nox_ceil_div(count, width), 1);
    return 200 + nox_ceil_div(count, NOX_LANES) * (keys.end - keys.begin + 8) * (depth + 24) / (2 * blocks);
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
static __attribute__((unused)) nox_entry *nox_sort(nox_entry *entries, nox_entry *spare, int64_t count) {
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
