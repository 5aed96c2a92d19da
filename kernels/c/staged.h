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
