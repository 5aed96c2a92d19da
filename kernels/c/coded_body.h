/* Products of floats with weights that stay as their codes in memory. It comes before tile_body.h. */

typedef float vector __attribute__((vector_size(NOX_LANES * 4), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(NOX_LANES * 4), aligned(1), may_alias));

/* A small integer in the low bits of 2^23 is that float plus the integer, which saves converting it. */
#define BIAS_BITS 0x4b000000
#define AHEAD_BYTES 4096

NOX_INLINE vector biased_code(integers word, int place, const int bits) {
    return (vector)(((word >> (place * bits)) & ((1 << bits) - 1)) | BIAS_BITS);
}

NOX_INLINE vector biased_zero(const nox_codes *codes, int64_t at) {
    integers zero = (integers){0} + codes->zero;
    if (codes->zeros) {
        int32_t each[NOX_LANES];
#pragma omp simd
        for (int lane = 0; lane < NOX_LANES; lane++) each[lane] = codes->zeros[at + lane];
        zero = *(const integers *)each;
    }
    return (vector)(zero | BIAS_BITS);
}

NOX_INLINE void decode_with(const nox_product *p, int64_t first, int64_t count, float *restrict target, const int bits) {
    const nox_codes codes = *p->codes;
    const int64_t width = p->width, per_word = 32 / bits;
    for (int64_t line = first, end; line < first + count; line = end) {
        const int64_t block = line / codes.block;
        end = nox_min(first + count, (block + 1) * codes.block);
        for (int64_t column = 0; column < p->columns; column += NOX_LANES) {
            const vector zero = biased_zero(&codes, block * width + column);
            const vector scale = *(const vector *)(codes.scales + block * width + column);
            for (int64_t k = line; k < end;) {
                const uint8_t *const at = codes.words + (k / per_word * width + column) * 4;
                const integers word = *(const integers *)at;
                float *const lines = target + (k - first) * width + column;
                __builtin_prefetch((const void *)((uintptr_t)at + 2 * AHEAD_BYTES), 0, 2);
                if (k % per_word || k + per_word > end) {
                    *(vector *)lines = (biased_code(word, k++ % per_word, bits) - zero) * scale;
                    continue;
                }
#pragma GCC unroll 8
                for (int i = 0; i < per_word; i++) *(vector *)(lines + i * width) = (biased_code(word, i, bits) - zero) * scale;
                k += per_word;
            }
        }
    }
}

/* Writes `count` lines of the panel as floats. */
static void decode(const nox_product *p, int64_t first, int64_t count, float *target) {
    p->codes->bits == 4 ? decode_with(p, first, count, target, 4) : decode_with(p, first, count, target, 8);
}

/* One row uses each weight once, so it decodes them in registers, and scales only the sum of each block. */
NOX_INLINE void multiply_row_with(const nox_product *p, int64_t r, int64_t column, const int vectors, const int bits) {
    const nox_codes codes = *p->codes;
    const int64_t depth = p->depth, width = p->width;
    const int per_word = 32 / bits;
    const float *const row = p->rows[r];
    const uint8_t *words = codes.words + column * 4;
    vector total[NOX_VECTORS] = {0};
    for (int64_t first = 0, at = column; first < depth; first += codes.block, at += width) {
        vector zero[NOX_VECTORS], partial[2][NOX_VECTORS] = {0}; /* two, to hide the latency of an addition */
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            zero[v] = biased_zero(&codes, at + v * NOX_LANES);
            __builtin_prefetch((const void *)((uintptr_t)(codes.scales + at + v * NOX_LANES) + AHEAD_BYTES / 4));
        }
        for (int64_t k = first; k < nox_min(first + codes.block, depth); k += per_word, words += width * 4) {
#pragma GCC unroll 4
            for (int line = 0; line < vectors * NOX_LANES * 4; line += 64) __builtin_prefetch((const void *)((uintptr_t)words + AHEAD_BYTES + line));
#pragma GCC unroll 8
            for (int i = 0; i < per_word; i++)
#pragma GCC unroll 4
                for (int v = 0; v < vectors; v++)
                    partial[i % 2][v] += (biased_code(((const integers *)words)[v], i, bits) - zero[v]) * row[k + i];
        }
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) total[v] += (partial[0][v] + partial[1][v]) * ((const vector *)(codes.scales + at))[v];
    }
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) ((vector *)(p->sums + r * width + column))[v] = total[v];
}

NOX_INLINE void multiply_row(const nox_product *p, int64_t r, const int bits) {
    int64_t column = 0;
    for (; column + NOX_TILE_COLUMNS <= p->width; column += NOX_TILE_COLUMNS) multiply_row_with(p, r, column, NOX_VECTORS, bits);
    for (; column < p->columns; column += NOX_LANES) multiply_row_with(p, r, column, 1, bits);
}

/* Does the whole product, if it has so few rows that decoding into memory would not pay. */
static bool multiply_few_rows(const nox_product *p) {
    const int per_word = 32 / p->codes->bits;
    if (p->row_count > 2 || p->taps > 1 || p->depth % per_word || p->codes->block % per_word) return false;
    for (int64_t r = 0; r < p->row_count; r++) p->codes->bits == 4 ? multiply_row(p, r, 4) : multiply_row(p, r, 8);
    return true;
}
