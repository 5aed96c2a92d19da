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
