/* Multiplies by 4, 8 and 16-bit weights at every width of a panel, on any architecture, and exits with 1 unless all sums are exact. */

#include <stdlib.h>
enum { ROWS = 8, K = 64, WIDEST = 64 };
static float x[ROWS][K], sums[2 * NOX_TILE_ROWS * WIDEST], room[NOX_DECODED_FLOATS];
static uint8_t words[K * WIDEST], zeros[2 * WIDEST];
static uint16_t narrow[K * WIDEST];
static const float *rows[ROWS];

static bool is_right(int bits, int width, bool is_bfloat16) {
    nox_row_block blocks[2 * NOX_TILE_ROWS * 2];
    for (int i = 0; i < K * width; i++) narrow[i] = is_bfloat16 ? nox_to_bfloat16(i % 3 + 1) : nox_to_float16(i % 3 + 1);
    const nox_quantised_panel panel = {bits == 16 ? (uint8_t *)narrow : words, bits, 32, narrow, zeros, 0, is_bfloat16, room};
    const int count = bits == 16 && width == NOX_LANES ? 2 : ROWS;
    if (bits == 16) nox_multiply_quantised(&(nox_matmul){rows, count, 1, K, 1, 0, width, width, sums, .quantised = &panel});
    else nox_quantise_rows(rows, count, K, bits, blocks), nox_multiply_blockwise(&(nox_blockwise_matmul){blocks, count, K, &panel, width, sums}, nox_traits());
    for (int r = 0; r < count; r++)
        for (int c = 0; c < width; c++) {
            for (int k = 0, each = 32 / bits; k < K; k++) {
                const int at = k / 32 * width + c, byte = words[(k / each * width + c) * 4 % sizeof words + k % each * bits / 8];
                const int value = bits == 4 ? byte >> k % 2 * 4 & 15 : byte;
                sums[r * width + c] -= x[r][k] * (bits == 16 ? (k * width + c) % 3 + 1 : (value - zeros[at]) * (at % 3 + 1));
            }
            if (sums[r * width + c]) return false;
        }
    return true;
}

int main(void) {
    for (int i = 0; i < sizeof words; i++) words[i] = i % 3 ? rand() : 255, zeros[i % sizeof zeros] = rand() % 16;
    for (int r = 0; r < ROWS; r++) /* whole numbers with a peak of 127, which quantising leaves as they are */
        for (int k = 0; k < K; k++) rows[r] = x[r], x[r][k] = k % 32 == 0 ? 127 : k % 32 == 1 ? -127 : rand() % 127 - 63;
    for (int width = NOX_LANES; width <= WIDEST; width += NOX_LANES)
        if (!(is_right(4, width, true) && is_right(8, width, true) && is_right(16, width, true) && is_right(16, width, false))) return 1;
    return 0;
}
