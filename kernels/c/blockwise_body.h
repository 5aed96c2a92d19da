/* Matmuls of quantised weights by rows that are quantised in blocks of NOX_ROW_BLOCK, on integer dot products.
 *
 * Weights are unsigned and rows signed. Two neighbours in a row sum to at most 128 in magnitude, so their products with
 * any two weights sum within 16 bits, as AVX2's instruction needs. With 4-bit weights a whole block does. A block's sums
 * are exact, zero point included, and only its scales are applied in float. */

#define WORDS (NOX_ROW_BLOCK / 4)
#define LOW_BITS(bits) (int32_t)(((1u << bits) - 1) * 0x01010101u) /* of each byte */
#define IN_ORDER __asm__ volatile("" : : : "memory") /* nothing is loaded ahead of here, since no register is free */
#define DIRECT_ROWS 3 /* up to which rows read the packed weights one by one */

/* `peak_of` compares magnitudes as integers, which puts NaN on top. For 4-bit weights `round_block` `splits` it: the
 * even elements come first, as a word of weights holds them in the low halves of its bytes. */
#if defined(__AVX2__)
typedef float octet __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t integer_octet __attribute__((vector_size(32), aligned(1), may_alias));

#define APPLY(instruction, a, b) ({ integer_octet result; __asm__(instruction " %2, %1, %0" : "=x"(result) : "x"(a), "x"(b)); result; })
#define SHUFFLED(instruction, a) ({ integer_octet moved; __asm__(instruction ", %1, %0" : "=x"(moved) : "x"(a)); moved; })
#define MAGNITUDES(a) ((integer_octet)(a) & 0x7fffffff)

NOX_INLINE float peak_of(const float *row) {
    const octet *const x = (const octet *)row;
    const integer_octet early = APPLY("vhaddps", x[0], x[1]), late = APPLY("vhaddps", x[2], x[3]);
    const integer_octet pairs = APPLY("vpmaxsd", MAGNITUDES(early), MAGNITUDES(late));
    integer_octet peak = (integer_octet)((octet)pairs * NOX_PAIR_SHARE);
    UNROLLED for (int i = 0; i < 4; i++) peak = APPLY("vpmaxsd", peak, MAGNITUDES(x[i]));
    peak = APPLY("vpmaxsd", peak, SHUFFLED("vpermq $0x4e", peak));
    peak = APPLY("vpmaxsd", peak, SHUFFLED("vpshufd $0x4e", peak));
    return ((octet)APPLY("vpmaxsd", peak, SHUFFLED("vpshufd $0xb1", peak)))[0];
}

NOX_INLINE void round_block(const float *restrict row, nox_row_block *restrict block, const bool splits) {
    const octet *const x = (const octet *)row;
    const float scale = block->scale;
    integer_octet values[4], sum = {0};
    UNROLLED for (int i = 0; i < 4; i++) sum += values[i] = __builtin_ia32_cvtps2dq256(x[i] / scale);
    const integer_octet low = APPLY("vpackssdw", values[0], values[1]), high = APPLY("vpackssdw", values[2], values[3]);
    integer_octet bytes = APPLY("vpacksswb", low, high);
    bytes = APPLY("vpermd", ((integer_octet){0, 4, 1, 5, 2, 6, 3, 7}), bytes);
    if (splits) {
        const integer_octet order = {0x06040200, 0x0e0c0a08, 0x07050301, 0x0f0d0b09, 0x06040200, 0x0e0c0a08, 0x07050301, 0x0f0d0b09};
        bytes = APPLY("vpshufb", bytes, order);
        bytes = SHUFFLED("vpermq $0xd8", bytes);
    }
    sum += SHUFFLED("vpermq $0x4e", sum);
    sum += SHUFFLED("vpshufd $0x4e", sum);
    *(integer_octet *)block->values = bytes;
    block->sum = (float)(sum[0] + sum[1]);
}
#else
NOX_INLINE uint32_t magnitude(float x) { return nox_bits(x) & 0x7fffffffu; }

NOX_INLINE float peak_of(const float *x) {
    uint32_t peak = 0;
#pragma omp simd reduction(max : peak)
    for (int i = 0; i < NOX_ROW_BLOCK / 2; i++) {
        const uint32_t a = magnitude(x[2 * i]), b = magnitude(x[2 * i + 1]), both = magnitude((x[2 * i] + x[2 * i + 1]) * NOX_PAIR_SHARE);
        const uint32_t single = a > b ? a : b, most = single > both ? single : both;
        peak = most > peak ? most : peak;
    }
    return nox_float(peak);
}

NOX_INLINE void round_block(const float *restrict x, nox_row_block *restrict block, const bool splits) {
    const float scale = block->scale;
    const float shifter = 12582912.0f; /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */
    int8_t values[NOX_ROW_BLOCK];
    int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < NOX_ROW_BLOCK; i++) {
        const int32_t value = (int32_t)(nox_bits(x[i] / scale + shifter) - nox_bits(shifter));
        values[i] = (int8_t)value, sum += value;
    }
    if (splits)
#pragma omp simd
        for (int i = 0; i < NOX_ROW_BLOCK / 2; i++) block->values[i] = values[2 * i], block->values[NOX_ROW_BLOCK / 2 + i] = values[2 * i + 1];
    else __builtin_memcpy(block->values, values, sizeof values);
    block->sum = (float)sum;
}
#endif

/* The blocks of a tile's rows lie side by side. */
NOX_INLINE nox_row_block *blocks_of(nox_row_block *all, int64_t row, int64_t count) {
    return all + row / NOX_TILE_ROWS * count * NOX_TILE_ROWS + row % NOX_TILE_ROWS;
}

void nox_quantise_rows(const float *const *rows, int64_t row_count, int64_t k_size, int bits, nox_row_block *blocks) {
    const int64_t count = nox_ceil_div(k_size, NOX_ROW_BLOCK), whole = k_size / NOX_ROW_BLOCK;
    float last[NOX_ROW_BLOCK] = {0}; /* a ragged block, filled up */
    for (int64_t r = 0; r < row_count; r++) {
        nox_row_block *const own = blocks_of(blocks, r, count);
        const float *const row = rows[r];
        for (int64_t k = whole * NOX_ROW_BLOCK; k < k_size; k++) last[k % NOX_ROW_BLOCK] = row[k];
        /* Two loops, because the steps of one block wait for each other, and only those of several can overlap. */
        for (int64_t i = 0; i < count; i++) {
            const float peak = peak_of(i < whole ? row + i * NOX_ROW_BLOCK : last);
            own[i * NOX_TILE_ROWS].scale = peak < NOX_INF ? nox_at_leastf(peak / 127, 0x1p-126f) : NOX_NAN;
        }
        for (int64_t i = 0; i < count; i++) round_block(i < whole ? row + i * NOX_ROW_BLOCK : last, own + i * NOX_TILE_ROWS, bits == 4);
    }
    for (int64_t r = row_count; r % NOX_TILE_ROWS > DIRECT_ROWS; r++) /* they fill the last tile */
        for (int64_t i = 0; i < count; i++) blocks_of(blocks, r, count)[i * NOX_TILE_ROWS] = (nox_row_block){.scale = 0};
}

/* How products are summed: in pairs and then in 32 bits, in 16 bits all through a block, or by one instruction. */
enum summing { BY_PAIRS, IN_HALVES, BY_DOT_PRODUCTS };

#if defined(__AVX2__) && NOX_LANES >= 8
NOX_INLINE integers summed_halves(integers sums) {
    __asm__ volatile("vpmaddwd %1, %0, %0" : "+" REGISTER(sums) : SPARE(ones.all));
    return sums;
}

/* Each step is one piece of assembly, or the compiler would multiply far ahead and run out of registers. */
NOX_INLINE integers add_pairs(integers sums, integers weights, integers values, const bool in_halves, const bool is_first) {
    integers products;
    if (is_first) {
        __asm__ volatile("vpmaddubsw %2, %1, %0" : "=" REGISTER(products) : REGISTER(weights), REGISTER(values));
        if (in_halves) return products;
        return summed_halves(products);
    }
    if (in_halves)
        __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+" REGISTER(sums), "=&" REGISTER(products) : REGISTER(weights), REGISTER(values));
    else
        __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                : "+" REGISTER(sums), "=&" REGISTER(products) : REGISTER(weights), REGISTER(values), SPARE(ones.all));
    return sums;
}
#else
NOX_INLINE integers summed_halves(integers sums) { return ((integers)((unsigned_integers)sums << 16) >> 16) + (sums >> 16); }

NOX_INLINE integers add_pairs(integers sums, integers weights, integers values, const bool in_halves, NOX_UNUSED const bool is_first) {
    const unsigned_halves w = (unsigned_halves)weights;
    const halves products = (halves)(w & 255) * ((halves)((unsigned_halves)values << 8) >> 8) + (halves)(w >> 8) * ((halves)values >> 8);
    if (in_halves) return (integers)((halves)sums + products);
    return sums + summed_halves((integers)products);
}
#endif

/* Arm's dot product takes signed weights, so they and their zero points move down by this much. */
#define MOVED (NOX_SIGNED_ACTIVATIONS ? 128 : 0)

NOX_INLINE integers add_products(integers sums, integers weights, integers values, const enum summing how, const bool is_first) {
#ifdef DOT
    if (how == BY_DOT_PRODUCTS) {
        DOT(sums, weights ^ (int32_t)(MOVED * 0x01010101u), values);
        return sums;
    }
#endif
    return add_pairs(sums, weights, values, how == IN_HALVES, is_first);
}

NOX_INLINE vector add_block(vector total, integers sums, float row_sum, vector scale, vector zero, const enum summing how) {
    if (how == IN_HALVES) sums = summed_halves(sums);
    if (how == BY_DOT_PRODUCTS) zero -= MOVED;
    return total + (__builtin_convertvector(sums, vector) - zero * row_sum) * scale;
}

/* One row, which reads the weights as they are packed, at the speed of memory. */
NOX_INLINE void multiply_direct(const nox_blockwise_matmul *p, int64_t r, int64_t column, const int vectors, const int bits, const enum summing how) {
    const nox_quantised_panel panel = *p->panel;
    const int64_t width = p->width, count = nox_ceil_div(p->k_size, NOX_ROW_BLOCK);
    const nox_row_block *row = blocks_of(p->blocks, r, count);
    const uint8_t *words = panel.words + column * 4;
    vector total[NOX_VECTORS] = {{0}};
    for (int64_t i = 0, at = column, left = panel.block; i < count; i++, row += NOX_TILE_ROWS) {
        integers sums[NOX_VECTORS] = {{0}};
        UNROLLED for (int word = 0; word < WORDS * bits / 8; word++, words += width * 4) {
            UNROLLED for (int line = 0; line < vectors * NOX_LANES * 4; line += 64) __builtin_prefetch((const void *)((uintptr_t)words + AHEAD_BYTES + line));
            const integers low = spread_word(row->values + 4 * word), high = spread_word(row->values + 4 * ((word + WORDS / 2) % WORDS));
            UNROLLED for (int v = 0; v < vectors; v++) {
                const integers weights = ((const integers *)words)[v];
                sums[v] = add_products(sums[v], weights & LOW_BITS(bits), low, how, word == 0);
                if (bits == 4) sums[v] = add_products(sums[v], weights >> 4 & LOW_BITS(4), high, how, false);
            }
        }
        UNROLLED for (int v = 0; v < vectors; v++)
            total[v] = add_block(total[v], sums[v], row->sum, scales(&panel, at + v * NOX_LANES) * row->scale, zero_points(&panel, at + v * NOX_LANES), how);
        if ((left -= NOX_ROW_BLOCK) == 0) prefetch_parameters(&panel, at += width, vectors), left = panel.block;
    }
    UNROLLED for (int v = 0; v < vectors; v++) ((vector *)(p->sums + r * width + column))[v] = total[v];
}

/* For many rows, each block of the panel is first written out: a line of bytes for each word, its scales and its zero points. */
NOX_INLINE void unpack_with(const nox_blockwise_matmul *p, const int bits) {
    const nox_quantised_panel panel = *p->panel;
    const int64_t width = p->width;
    const uint8_t *words = panel.words;
    float *target = panel.decoded;
    for (int64_t k = 0, at = 0, left = panel.block; k < p->k_size; k += NOX_ROW_BLOCK) {
        for (int64_t column = 0; column < width; column += NOX_LANES) {
            UNROLLED for (int word = 0; word < WORDS * bits / 8; word++) {
                const integers weights = *(const integers *)(words + (word * width + column) * 4);
                *(integers *)(target + word * width + column) = weights & LOW_BITS(bits);
                if (bits == 4) *(integers *)(target + (word + WORDS / 2) * width + column) = weights >> 4 & LOW_BITS(4);
            }
            *(vector *)(target + WORDS * width + column) = scales(&panel, at + column);
            *(vector *)(target + (WORDS + 1) * width + column) = zero_points(&panel, at + column);
        }
        nox_prefetch((const void *)((uintptr_t)words + AHEAD_BYTES), WORDS * bits / 2 * width);
        words += WORDS * bits / 2 * width, target += (WORDS + 2) * width;
        if ((left -= NOX_ROW_BLOCK) == 0) at += width, left = panel.block;
    }
}

/* The registers hold a block's integer sums, so the totals stay in memory. */
NOX_INLINE void multiply_unpacked(const nox_blockwise_matmul *p, int64_t first, int64_t column, const int vectors, const int64_t width,
                                  const enum summing how) {
    const int64_t stride = width / NOX_LANES, count = nox_ceil_div(p->k_size, NOX_ROW_BLOCK);
    const nox_row_block *rows = blocks_of(p->blocks, first, count);
    const vector *lines = (const vector *)(p->panel->decoded + column);
    vector *const totals = (vector *)(p->sums + first * width + column);
    UNROLLED for (int r = 0; r < NOX_TILE_ROWS; r++)
        UNROLLED for (int v = 0; v < vectors; v++) totals[r * stride + v] = (vector){0};
    for (int64_t i = 0; i < count; i++, rows += NOX_TILE_ROWS, lines += (WORDS + 2) * stride) {
        integers sums[NOX_TILE_ROWS][NOX_VECTORS] = {{{0}}};
        UNROLLED for (int word = 0; word < WORDS; word++) {
            integers weights[NOX_VECTORS];
            IN_ORDER;
            UNROLLED for (int v = 0; v < vectors; v++) weights[v] = (integers)lines[word * stride + v];
            UNROLLED for (int r = 0; r < NOX_TILE_ROWS; r++) {
                const integers values = spread_word(rows[r].values + 4 * word);
                UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = add_products(sums[r][v], weights[v], values, how, word == 0);
            }
        }
        IN_ORDER;
        UNROLLED for (int r = 0; r < NOX_TILE_ROWS; r++) {
            const float scale = rows[r].scale, sum = rows[r].sum;
            UNROLLED for (int v = 0; v < vectors; v++)
                totals[r * stride + v] = add_block(totals[r * stride + v], sums[r][v], sum, lines[WORDS * stride + v] * scale, lines[(WORDS + 1) * stride + v], how);
        }
    }
}

NOX_INLINE void multiply_blockwise(const nox_blockwise_matmul *p, const int bits, const enum summing how) {
    const int64_t spare = p->row_count % NOX_TILE_ROWS, tiled = spare > DIRECT_ROWS ? p->row_count : p->row_count - spare;
    if (tiled) unpack_with(p, bits);
    for (int64_t r = 0; r < tiled; r += NOX_TILE_ROWS) {
        if (p->width == NOX_TILE_COLUMNS) multiply_unpacked(p, r, 0, NOX_VECTORS, NOX_TILE_COLUMNS, how);
#if NOX_VECTORS == 4
        else if (p->width == 3 * NOX_LANES) multiply_unpacked(p, r, 0, 3, 3 * NOX_LANES, how);
        else if (p->width == 2 * NOX_LANES) multiply_unpacked(p, r, 0, 2, 2 * NOX_LANES, how);
#endif
        else if (p->width % NOX_TILE_COLUMNS == 0) /* the weights were packed for an architecture with wider vectors */
            for (int64_t column = 0; column < p->width; column += NOX_TILE_COLUMNS) multiply_unpacked(p, r, column, NOX_VECTORS, p->width, how);
        else for (int64_t column = 0; column < p->width; column += NOX_LANES) multiply_unpacked(p, r, column, 1, p->width, how);
    }
    for (int64_t r = tiled; r < p->row_count; r++) {
        if (p->width == NOX_TILE_COLUMNS) multiply_direct(p, r, 0, NOX_VECTORS, bits, how);
        else for (int64_t column = 0; column < p->width; column += NOX_LANES) multiply_direct(p, r, column, 1, bits, how);
    }
}

void nox_multiply_blockwise(const nox_blockwise_matmul *p, NOX_UNUSED int traits) {
#ifdef DOT
    if (traits & DOT_KIND) {
        p->panel->bits == 4 ? multiply_blockwise(p, 4, BY_DOT_PRODUCTS) : multiply_blockwise(p, 8, BY_DOT_PRODUCTS);
        return;
    }
#endif
    p->panel->bits == 4 ? multiply_blockwise(p, 4, IN_HALVES) : multiply_blockwise(p, 8, BY_PAIRS);
}
