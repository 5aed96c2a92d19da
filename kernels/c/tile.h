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
