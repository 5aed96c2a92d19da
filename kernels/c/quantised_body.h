/* Matmuls of floats with weights that stay quantised or 16-bit in memory. */

typedef float quartet __attribute__((vector_size(16), aligned(4), may_alias));

#define SUMMED_LINES 64 /* before the zero point is taken off, so that little cancels */
#define MOST_PARTS 2048 /* such sums in one float total, so that it loses few digits */

NOX_INLINE vector code_at(unsigned_integers word, int place, const int bits) { return as_floats(word >> place * bits & ((1u << bits) - 1)); }

NOX_INLINE void decode_with(const nox_matmul *p, int64_t first, int64_t count, float *restrict target, const int bits) {
    const nox_quantised_panel quantised = *p->quantised;
    const int64_t width = p->width, per_word = 32 / bits;
    for (int64_t line = first, end; line < first + count; line = end) {
        const int64_t block = line / quantised.block;
        end = nox_min(first + count, (block + 1) * quantised.block);
        for (int64_t column = 0; column < p->columns; column += NOX_LANES) {
            const vector zero = zero_points(&quantised, block * width + column);
            const vector scale = scales(&quantised, block * width + column);
            for (int64_t k = line; k < end;) {
                const uint8_t *const at = quantised.words + (k / per_word * width + column) * 4;
                const unsigned_integers word = *(const unsigned_integers *)at;
                float *const lines = target + (k - first) * width + column;
                __builtin_prefetch((const void *)((uintptr_t)at + 2 * AHEAD_BYTES), 0, 2);
                if (k % per_word || k + per_word > end) {
                    *(vector *)lines = (code_at(word, k++ % per_word, bits) - zero) * scale;
                    continue;
                }
                UNROLLED for (int i = 0; i < per_word; i++) *(vector *)(lines + i * width) = (code_at(word, i, bits) - zero) * scale;
                k += per_word;
            }
        }
    }
}

NOX_INLINE void widen_lines(const nox_matmul *p, int64_t first, int64_t count, float *restrict target, const bool is_bfloat16) {
    const uint16_t *const source = (const uint16_t *)p->quantised->words + first * p->width;
    for (int64_t at = 0, end = count * p->width; at < end; at += NOX_LANES) {
        __builtin_prefetch((const void *)((uintptr_t)(source + at) + 2 * AHEAD_BYTES), 0, 2);
        *(vector *)(target + at) = from_halves(source + at, is_bfloat16);
    }
}

void nox_decode(const nox_matmul *p, int64_t first, int64_t count, float *target) {
    if (p->quantised->bits == 16)
        p->quantised->is_bfloat16 ? widen_lines(p, first, count, target, true) : widen_lines(p, first, count, target, false);
    else
        p->quantised->bits == 4 ? decode_with(p, first, count, target, 4) : decode_with(p, first, count, target, 8);
}

/* One row uses each weight once, so decoding is most of the work. A value is therefore only masked and converted where it
 * lies in its word: the row's element is divided by that place's power of two, and the zero point and the scale are
 * applied to whole sums. The top value is shifted down, because the conversion is signed. */
NOX_INLINE void multiply_row_with(const nox_matmul *p, int64_t r, int64_t column, const int vectors, const int bits) {
    const nox_quantised_panel quantised = *p->quantised;
    const int64_t k_size = p->k_size, width = p->width;
    const int per_word = 32 / bits;
    const quartet places[2] = {bits == 4 ? (quartet){1, 0x1p-4f, 0x1p-8f, 0x1p-12f} : (quartet){1, 0x1p-8f, 0x1p-16f, 1},
                               {0x1p-16f, 0x1p-20f, 0x1p-24f, 1}};
    const float *const row = p->rows[r];
    const uint8_t *words = quantised.words + column * 4;
    vector total[NOX_VECTORS] = {{0}};
    for (int64_t k = 0, at = column, block_end = quantised.block; k < k_size;) {
        vector partial[2][NOX_VECTORS] = {{{0}}}; /* two, to hide the latency of an addition */
        quartet elements = {0};
        for (const int64_t end = nox_min(nox_min(block_end, k_size), k + SUMMED_LINES); k < end; k += per_word, words += width * 4) {
            float divided[8];
            UNROLLED for (int q = 0; q < per_word / 4; q++) {
                elements += ((const quartet *)(row + k))[q];
                ((quartet *)divided)[q] = ((const quartet *)(row + k))[q] * places[q];
            }
            __asm__("" : "+m"(divided)); /* a broadcast from memory takes no arithmetic unit */
            UNROLLED for (int line = 0; line < vectors * NOX_LANES * 4; line += 64) __builtin_prefetch((const void *)((uintptr_t)words + AHEAD_BYTES + line));
            UNROLLED for (int i = 0; i < per_word; i++)
                UNROLLED for (int v = 0; v < vectors; v++) {
                    const unsigned_integers word = ((const unsigned_integers *)words)[v];
                    partial[i % 2][v] += (i == per_word - 1 ? as_floats(word >> i * bits) : as_floats(word & ((1u << bits) - 1) << i * bits)) * divided[i];
                }
        }
        const float sum = (elements[0] + elements[2]) + (elements[1] + elements[3]);
        UNROLLED for (int v = 0; v < vectors; v++)
            total[v] += (partial[0][v] + partial[1][v] - zero_points(&quantised, at + v * NOX_LANES) * sum) * scales(&quantised, at + v * NOX_LANES);
        if (k == block_end) block_end += quantised.block, prefetch_parameters(&quantised, at += width, vectors);
    }
    UNROLLED for (int v = 0; v < vectors; v++) ((vector *)(p->sums + r * width + column))[v] = total[v];
}

NOX_INLINE void multiply_row(const nox_matmul *p, int64_t r, const int bits) {
    int64_t column = 0;
    for (; column + NOX_TILE_COLUMNS <= p->width; column += NOX_TILE_COLUMNS) multiply_row_with(p, r, column, NOX_VECTORS, bits);
    for (; column < p->columns; column += NOX_LANES) multiply_row_with(p, r, column, 1, bits);
}

NOX_INLINE void widen_row_with(const nox_matmul *p, int64_t r, int64_t column, const int vectors, const bool is_bfloat16) {
    const int64_t k_size = p->k_size, width = p->width;
    const float *const row = p->rows[r];
    const uint16_t *line = (const uint16_t *)p->quantised->words + column;
    vector total[NOX_VECTORS] = {{0}};
    for (int64_t k = 0; k < k_size;) {
        vector partial[4][NOX_VECTORS] = {{{0}}}; /* four, to hide the latency of an addition */
        const int64_t end = nox_min(k_size, k + 4 * SUMMED_LINES);
        for (; k + 4 <= end; k += 4, line += 4 * width) {
            UNROLLED for (int at = 0; at < 4 * vectors * NOX_LANES * 2; at += 64) __builtin_prefetch((const void *)((uintptr_t)line + AHEAD_BYTES + at));
            UNROLLED for (int i = 0; i < 4; i++)
                UNROLLED for (int v = 0; v < vectors; v++) partial[i][v] += from_halves(line + i * width + v * NOX_LANES, is_bfloat16) * row[k + i];
        }
        for (; k < end; k++, line += width)
            UNROLLED for (int v = 0; v < vectors; v++) partial[0][v] += from_halves(line + v * NOX_LANES, is_bfloat16) * row[k];
        UNROLLED for (int v = 0; v < vectors; v++) total[v] += (partial[0][v] + partial[1][v]) + (partial[2][v] + partial[3][v]);
    }
    UNROLLED for (int v = 0; v < vectors; v++) ((vector *)(p->sums + r * width + column))[v] = total[v];
}

NOX_INLINE void widen_row(const nox_matmul *p, int64_t r, const bool is_bfloat16) {
    int64_t column = 0;
    for (; column + NOX_TILE_COLUMNS <= p->width; column += NOX_TILE_COLUMNS) widen_row_with(p, r, column, NOX_VECTORS, is_bfloat16);
    for (; column < p->columns; column += NOX_LANES) widen_row_with(p, r, column, 1, is_bfloat16);
}

/* Does the whole matmul, if it has so few rows that decoding into memory would not pay. It gives up on sums that are
 * not finite: taking the zero point off late turns an infinity into NaN. */
static bool multiply_few_rows(const nox_matmul *p) {
    if (p->row_count > 3 || p->taps > 1) return false;
    if (p->quantised->bits == 16) {
        if (p->k_size > MOST_PARTS * SUMMED_LINES) return false;
        for (int64_t r = 0; r < p->row_count; r++) p->quantised->is_bfloat16 ? widen_row(p, r, true) : widen_row(p, r, false);
        return true;
    }
    const int per_word = 32 / p->quantised->bits;
    if (p->k_size % per_word || p->quantised->block % per_word) return false;
    if (p->k_size > MOST_PARTS * nox_min(SUMMED_LINES, p->quantised->block)) return false;
    int finite = 1;
    for (int64_t r = 0; r < p->row_count; r++) {
        p->quantised->bits == 4 ? multiply_row(p, r, 4) : multiply_row(p, r, 8);
#pragma omp simd reduction(& : finite)
        for (int64_t c = 0; c < p->columns; c++) finite &= __builtin_fabsf(p->sums[r * p->width + c]) < NOX_INF;
    }
    return finite;
}

void nox_multiply_quantised(const nox_matmul *p) {
    if (multiply_few_rows(p)) return;
    nox_matmul decoding = *p;
    decoding.decode = nox_decode;
    nox_multiply(&decoding);
}
