/* Winograd's transforms of a conv's input and of its products. */

/* An output's rounding error follows the norm of its whole tile, where that of the direct sum follows its window's. This is
 * the most by which their squares may differ. In an even image they differ by 4, and in a conv net rarely by 16. */
#define MOST_CONTRAST 256.0f

NOX_INLINE void spread_line(const int outputs, const vector *d, vector *r, const int step) {
    if (outputs == 2) {
        r[0] = d[2] - d[0], r[step] = d[2] + d[1], r[2 * step] = d[2] - d[1], r[3 * step] = d[3] - d[1];
        return;
    }
    const vector even_p = d[4] - Q * Q * d[2], odd_p = d[3] - Q * Q * d[1];
    const vector even_q = d[4] - P * P * d[2], odd_q = d[3] - P * P * d[1];
    r[0] = d[4] - (P * P + Q * Q) * d[2] + P * P * Q * Q * d[0];
    r[step] = even_p + P * odd_p, r[2 * step] = even_p - P * odd_p;
    r[3 * step] = even_q + Q * odd_q, r[4 * step] = even_q - Q * odd_q;
    r[5 * step] = d[5] - (P * P + Q * Q) * d[3] + P * P * Q * Q * d[1];
}

NOX_INLINE void gather_line(const int outputs, const vector *m, vector *y, const int step) {
    const vector sum_p = m[1] + m[2], difference_p = m[1] - m[2];
    if (outputs == 2) {
        y[0] = m[0] + sum_p, y[step] = difference_p + m[3];
        return;
    }
    const vector sum_q = m[3] + m[4], difference_q = m[3] - m[4];
    y[0] = m[0] + sum_p + sum_q;
    y[step] = P * difference_p + Q * difference_q;
    y[2 * step] = P * P * sum_p + Q * Q * sum_q;
    y[3 * step] = m[5] + P * P * P * difference_p + Q * Q * Q * difference_q;
}

NOX_INLINE float sum_of_lanes(vector v) {
    UNROLLED for (int round = 0; round < __builtin_ctz(NOX_LANES); round++) v = ZIP(v, v, 0) + ZIP(v, v, NOX_LANES / 2);
    return v[0];
}

NOX_INLINE float sum_of_squares(const float *pixel, int64_t channels) {
    vector sum = {0};
    for (int64_t c = 0; c < channels; c += NOX_LANES) sum += *(const vector *)(pixel + c) * *(const vector *)(pixel + c);
    return sum_of_lanes(sum);
}

/* Whether the squares in each window add up to at least `least`, and those of the tile too without its largest pixel. */
static bool windows_reach(float least, int side, int height, int breadth, const float *const *pixels, int64_t channels) {
    float squares[36], total = 0, largest = 0;
    for (int at = 0; at < side * side; at++) total += squares[at] = sum_of_squares(pixels[at], channels), largest = nox_at_leastf(largest, squares[at]);
    if (total - largest < least) return false; /* all windows may hold it, and one meet it with a small tap */
    for (int top = 0; top < height; top++)
        for (int left = 0; left < breadth; left++) {
            float window = 0;
            for (int tap = 0; tap < 9; tap++) window += squares[(top + tap / 3) * side + left + tap % 3];
            if (window < least) return false;
        }
    return true;
}

NOX_INLINE bool spread(const int outputs, int height, int breadth, const float *const *pixels, int64_t channels, float *planes,
                       int64_t plane_stride) {
    const int side = outputs + 2;
    vector squares = {0};
    for (int64_t c = 0; c < channels; c += NOX_LANES) {
        vector line[6], turned[36];
        UNROLLED for (int y = 0; y < side; y++) {
            UNROLLED for (int x = 0; x < side; x++) line[x] = *(const vector *)(pixels[y * side + x] + c);
            vector own = line[0] * line[0];
            UNROLLED for (int x = 1; x < side; x++) own += line[x] * line[x];
            squares += own;
            spread_line(outputs, line, turned + y, side);
        }
        UNROLLED for (int x = 0; x < side; x++) {
            spread_line(outputs, turned + x * side, line, 1);
            UNROLLED for (int y = 0; y < side; y++) *(vector *)(planes + (y * side + x) * plane_stride + c) = line[y];
        }
    }
    const float total = sum_of_lanes(squares), least = total / MOST_CONTRAST;
    if (!(least < NOX_INF)) return false;
    /* Each window holds one of the pixels in the middle, and in most tiles that pixel alone is enough. */
    bool is_even = true;
    for (int y = nox_min(height, 2); y <= nox_min(height, 3); y++)
        for (int x = nox_min(breadth, 2); x <= nox_min(breadth, 3); x++) {
            const float own = sum_of_squares(pixels[y * side + x], channels);
            is_even &= own >= least && total - own >= least;
        }
    return is_even || windows_reach(least, side, height, breadth, pixels, channels);
}

NOX_INLINE void gather(const int outputs, const float *planes, int64_t plane_stride, int64_t columns, float *pixels, int64_t width) {
    const int side = outputs + 2;
    for (int64_t c = 0; c < columns; c += NOX_LANES) {
        vector line[6], turned[24];
        UNROLLED for (int y = 0; y < side; y++) {
            UNROLLED for (int x = 0; x < side; x++) line[x] = *(const vector *)(planes + (y * side + x) * plane_stride + c);
            gather_line(outputs, line, turned + y, side);
        }
        UNROLLED for (int x = 0; x < outputs; x++) {
            gather_line(outputs, turned + x * side, line, 1);
            UNROLLED for (int y = 0; y < outputs; y++) *(vector *)(pixels + (y * outputs + x) * width + c) = line[y];
        }
    }
}

void nox_sort_tiles(int outputs, int64_t height, int64_t breadth, int64_t first, int64_t last, nox_tile *tiles, int64_t *ends) {
    ends[0] = ends[1] = ends[2] = ends[3] = 0;
    for (int place = 0; place < last - first; place++) {
        nox_tile tile = nox_tile_at(outputs, height, breadth, first + place);
        const int kind = tile.height == outputs ? tile.breadth == outputs : 2 + (tile.breadth < outputs);
        for (int later = 3; later > kind; later--) /* each makes room by moving its first tile to its end */
            if (ends[later]++ > ends[later - 1]) tiles[ends[later] - 1] = tiles[ends[later - 1]];
        tile.place = place;
        tiles[ends[kind]++] = tile;
    }
}

bool nox_winograd_spread(int outputs, int height, int breadth, const float *const *pixels, int64_t channels, float *planes,
                         int64_t plane_stride) {
    if (outputs == 2) return spread(2, height, breadth, pixels, channels, planes, plane_stride);
    return spread(4, height, breadth, pixels, channels, planes, plane_stride);
}

void nox_winograd_gather(int outputs, const float *planes, int64_t plane_stride, int64_t columns, float *pixels, int64_t width) {
    outputs == 2 ? gather(2, planes, plane_stride, columns, pixels, width) : gather(4, planes, plane_stride, columns, pixels, width);
}
