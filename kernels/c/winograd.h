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
