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
