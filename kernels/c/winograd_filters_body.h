/* Winograd's transforms of filters that change from call to call, and of their gradients. */

#define MOST_TAP_CONTRAST 4096.0f /* of squares; constant filters meet the same test in codegen/c/templates/winograd.py */
#define CHANNELS_AHEAD 4

/* One over the product of a point's distances from the other finite points. */
#define AT_0 (float)(1.0 / (P * P * Q * Q))
#define AT_P (float)(0.5 / (P * P * (P * P - Q * Q)))
#define AT_Q (float)(0.5 / (Q * Q * (Q * Q - P * P)))

NOX_INLINE void spread_taps(const int outputs, const vector *w, vector *r, const int step) {
    if (outputs == 2) {
        const vector even = 0.5f * (w[0] + w[2]);
        r[0] = -w[0], r[step] = even + 0.5f * w[1], r[2 * step] = even - 0.5f * w[1], r[3 * step] = w[2];
        return;
    }
    const vector even_p = AT_P * w[0] + AT_P * P * P * w[2], even_q = AT_Q * w[0] + AT_Q * Q * Q * w[2];
    r[0] = AT_0 * w[0], r[5 * step] = w[2];
    r[step] = even_p + AT_P * P * w[1], r[2 * step] = even_p - AT_P * P * w[1];
    r[3 * step] = even_q + AT_Q * Q * w[1], r[4 * step] = even_q - AT_Q * Q * w[1];
}

NOX_INLINE void gather_taps(const int outputs, const vector *m, vector *w, const int step) {
    const vector sum_p = m[1] + m[2], difference_p = m[1] - m[2];
    if (outputs == 2) {
        w[0] = 0.5f * sum_p - m[0], w[step] = 0.5f * difference_p, w[2 * step] = 0.5f * sum_p + m[3];
        return;
    }
    const vector sum_q = m[3] + m[4], difference_q = m[3] - m[4];
    w[0] = AT_0 * m[0] + AT_P * sum_p + AT_Q * sum_q;
    w[step] = AT_P * P * difference_p + AT_Q * Q * difference_q;
    w[2 * step] = m[5] + AT_P * P * P * sum_p + AT_Q * Q * Q * sum_q;
}

NOX_INLINE void spread_outputs(const int outputs, const vector *y, vector *r, const int step) {
    r[0] = y[0], r[(outputs + 1) * step] = y[outputs - 1];
    if (outputs == 2) {
        r[step] = y[0] + y[1], r[2 * step] = y[0] - y[1];
        return;
    }
    const vector even_p = y[0] + P * P * y[2], odd_p = y[1] + P * P * y[3];
    const vector even_q = y[0] + Q * Q * y[2], odd_q = y[1] + Q * Q * y[3];
    r[step] = even_p + P * odd_p, r[2 * step] = even_p - P * odd_p;
    r[3 * step] = even_q + Q * odd_q, r[4 * step] = even_q - Q * odd_q;
}

/* Lanes beyond the last filter repeat it. */
NOX_INLINE void spread_filters(const int outputs, const nox_filters *f, int64_t first, int64_t channels, float *planes, int64_t plane_stride,
                               float *squares) {
    const int side = outputs + 2;
    const int64_t width = f->width, count = f->count, ahead = CHANNELS_AHEAD * f->channel_step;
    const int64_t tap_step = f->is_flipped ? -1 : 1, first_tap = f->is_flipped ? 8 : 0;
    for (int64_t c = 0; c < channels; c++)
        for (int64_t column = 0; column < count; column += NOX_LANES) {
            const float *lanes[NOX_LANES];
            UNROLLED for (int lane = 0; lane < NOX_LANES; lane++) {
                lanes[lane] = f->taps + (first + c) * f->channel_step + nox_min(column + lane, count - 1) * f->filter_step;
                __builtin_prefetch(lanes[lane] + ahead);
            }
            vector taps[9], line[6], turned[18];
            UNROLLED for (int tap = 0; tap < 9; tap++) {
                vector gathered = {0};
                UNROLLED for (int lane = 0; lane < NOX_LANES; lane++) gathered[lane] = lanes[lane][tap];
                taps[first_tap + tap * tap_step] = gathered;
                *(vector *)(squares + tap * width + column) += gathered * gathered;
            }
            UNROLLED for (int y = 0; y < 3; y++) spread_taps(outputs, taps + 3 * y, turned + y, 3);
            UNROLLED for (int x = 0; x < side; x++) {
                spread_taps(outputs, turned + 3 * x, line, 1);
                UNROLLED for (int y = 0; y < side; y++) *(vector *)(planes + (y * side + x) * plane_stride + c * width + column) = line[y];
            }
        }
}

void nox_winograd_filters(int outputs, const nox_filters *f, int64_t first, int64_t channels, float *planes, int64_t plane_stride,
                          float *squares) {
    for (int64_t at = 0; first == 0 && at < 9 * f->width; at += NOX_LANES) *(vector *)(squares + at) = (vector){0};
    if (outputs == 2) spread_filters(2, f, first, channels, planes, plane_stride, squares);
    else spread_filters(4, f, first, channels, planes, plane_stride, squares);
}

bool nox_filters_are_even(const nox_filters *f, const float *squares) {
    for (int64_t column = 0; column < f->count; column++)
        for (int corner = 0; corner < 4; corner++) {
            float largest = 0;
            for (int at = 0; at < 4; at++) {
                const float square = squares[((corner / 2 + at / 2) * 3 + corner % 2 + at % 2) * f->width + column];
                if (!(square < NOX_INF)) return false;
                largest = square > largest ? square : largest;
            }
            for (int tap = 0; tap < 9; tap++)
                if (squares[tap * f->width + column] > MOST_TAP_CONTRAST * largest) return false;
        }
    return true;
}

void nox_pack_filters(const nox_filters *f, int64_t channels, float *panel) {
    for (int64_t c = 0; c < channels; c++)
        for (int64_t column = 0; column < f->width; column++) {
            const float *const taps = f->taps + c * f->channel_step + nox_min(column, f->count - 1) * f->filter_step;
            for (int tap = 0; tap < 9; tap++) panel[((f->is_flipped ? 8 - tap : tap) * channels + c) * f->width + column] = taps[tap];
        }
}

NOX_INLINE bool spread_gradient(const int outputs, const float *const *pixels, int64_t channels, float *planes, int64_t plane_stride) {
    const int side = outputs + 2;
    vector zeros = {0};
    for (int64_t c = 0; c < channels; c += NOX_LANES) {
        vector line[6], turned[24];
        UNROLLED for (int y = 0; y < outputs; y++) {
            UNROLLED for (int x = 0; x < outputs; x++) line[x] = *(const vector *)(pixels[y * outputs + x] + c);
            spread_outputs(outputs, line, turned + y, outputs);
        }
        UNROLLED for (int x = 0; x < side; x++) {
            spread_outputs(outputs, turned + x * outputs, line, 1);
            if (x == 1) zeros += line[1] - line[1]; /* every pixel has a part in this point */
            UNROLLED for (int y = 0; y < side; y++) *(vector *)(planes + (y * side + x) * plane_stride + c) = line[y];
        }
    }
    bool is_finite = true;
    UNROLLED for (int lane = 0; lane < NOX_LANES; lane++) is_finite &= zeros[lane] == 0;
    return is_finite;
}

bool nox_winograd_spread_gradient(int outputs, const float *const *pixels, int64_t channels, float *planes, int64_t plane_stride) {
    if (outputs == 2) return spread_gradient(2, pixels, channels, planes, plane_stride);
    return spread_gradient(4, pixels, channels, planes, plane_stride);
}

NOX_INLINE void gather_filter(const int outputs, const float *planes, int64_t plane_stride, int64_t channels, float *taps) {
    const int side = outputs + 2;
    for (int64_t c = 0; c < channels; c += NOX_LANES) {
        vector line[6], turned[18];
        UNROLLED for (int y = 0; y < side; y++) {
            UNROLLED for (int x = 0; x < side; x++) line[x] = *(const vector *)(planes + (y * side + x) * plane_stride + c);
            gather_taps(outputs, line, turned + y, side);
        }
        UNROLLED for (int x = 0; x < 3; x++) {
            gather_taps(outputs, turned + x * side, line, 1);
            UNROLLED for (int y = 0; y < 3; y++)
                UNROLLED for (int lane = 0; lane < NOX_LANES; lane++) taps[(c + lane) * 9 + y * 3 + x] = line[y][lane];
        }
    }
}

void nox_winograd_gather_taps(int outputs, const float *planes, int64_t plane_stride, int64_t channels, float *taps) {
    outputs == 2 ? gather_filter(2, planes, plane_stride, channels, taps) : gather_filter(4, planes, plane_stride, channels, taps);
}

void nox_add_tile_gradient(int outputs, int height, int breadth, const float *const *gradients, int64_t filters, const float *const *pixels,
                           int64_t channels, double *sums) {
    for (int64_t filter = 0; filter < filters; filter++)
        for (int64_t c = 0; c < channels; c += NOX_LANES) {
            vector taps[9] = {{0}};
            for (int y = 0; y < height; y++)
                for (int x = 0; x < breadth; x++) {
                    const float *const *const window = pixels + y * (outputs + 2) + x, gradient = gradients[y * outputs + x][filter];
                    UNROLLED for (int tap = 0; tap < 9; tap++) taps[tap] += gradient * *(const vector *)(window[tap / 3 * (outputs + 2) + tap % 3] + c);
                }
            for (int tap = 0; tap < 9; tap++)
                UNROLLED for (int lane = 0; lane < NOX_LANES; lane++) sums[(filter * 9 + tap) * channels + c + lane] += taps[tap][lane];
        }
}
