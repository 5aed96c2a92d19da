/* More float32 functions that vectorise, to the error of those in math.h: pow, and those of angles.
 *
 * They need vectors that can round and divide quickly. Other processors are better served by libm. */

#if defined(__SSE4_1__) || defined(__aarch64__)

#if defined(__FMA__) || defined(__aarch64__)
#define nox_fmad __builtin_fma
#else
#define nox_fmad(a, b, c) ((a) * (b) + (c))
#endif

/* 2^(y * log2 |x|), in double, so that a result which a float can hold is exact. */
NOX_INLINE float nox_powf(float x, float y) {
    const float a = __builtin_fabsf(x);
    const nox_parts parts = nox_split_float(a);
    const double s = (parts.mantissa - 1.0) / (parts.mantissa + 1.0), u = s * s;
    double p = nox_fmad(nox_fmad(nox_fmad(1.0 / 13, u, 1.0 / 11), u, 1.0 / 9), u, 1.0 / 7);
    p = nox_fmad(nox_fmad(nox_fmad(p, u, 1.0 / 5), u, 1.0 / 3), u, 1.0);
    const float exponent = a == 0.0f ? -NOX_INF : a < NOX_INF ? parts.exponent : a;
    const double power = nox_at_mostd(nox_at_leastd(y * nox_fmad(p * s, 2.8853900817779268, exponent), -160.0), 130.0);
    const double shifter = 0x1.8p52 + 1023, shifted = power + shifter, r = (power - (shifted - shifter)) * 0.6931471805599453;
    double e = nox_fmad(nox_fmad(nox_fmad(1.0 / 362880, r, 1.0 / 40320), r, 1.0 / 5040), r, 1.0 / 720);
    e = nox_fmad(nox_fmad(nox_fmad(e, r, 1.0 / 120), r, 1.0 / 24), r, 1.0 / 6);
    e = nox_fmad(nox_fmad(nox_fmad(e, r, 0.5), r, 1.0), r, 1.0);
    const float size = (float)(e * NOX_BITCAST(uint64_t, double, NOX_BITCAST(double, uint64_t, shifted) << 52));
    const bool is_whole = __builtin_rintf(y) == y, is_odd = is_whole & (__builtin_rintf(0.5f * y) != 0.5f * y);
    const bool is_one = (y == 0.0f) | (x == 1.0f) | ((x == -1.0f) & (__builtin_fabsf(y) == NOX_INF));
    const bool is_complex = (x < 0.0f) & (a < NOX_INF) & !is_whole;
    return nox_wheref(is_one, 1.0f, nox_wheref(is_complex, NOX_NAN, nox_wheref(is_odd, __builtin_copysignf(size, x), size)));
}

/* x / 2 pi, less whole turns, for any x. The first five parts of 1 / 2 pi have 29 bits, so their products are exact. */
NOX_INLINE double nox_turns(float x) {
#define NOX_FRACTION(part) (x * part - __builtin_rint(x * part))
    const double coarse = NOX_FRACTION(0x1.45f306dp-3) + NOX_FRACTION(0x1.9391054p-32) + NOX_FRACTION(0x1.4fe13abp-61);
    return coarse + NOX_FRACTION(0x1.d1f534dp-90) + nox_fmad(x, 0x1.5993c439041fep-150, NOX_FRACTION(0x1.b81b6c5p-119));
#undef NOX_FRACTION
}

NOX_INLINE double nox_sine_of_turns(double turns) {
    const double shifter = 0x1.8p52, shifted = nox_fmad(turns, 2.0, shifter); /* its last bit counts the half turns */
    const double r = nox_fmad(shifted - shifter, -0.5, turns) * 6.283185307179586, u = r * r;
    double p = nox_fmad(nox_fmad(1.0 / 6227020800, u, -1.0 / 39916800), u, 1.0 / 362880);
    p = nox_fmad(nox_fmad(nox_fmad(p, u, -1.0 / 5040), u, 1.0 / 120), u, -1.0 / 6);
    const uint64_t sign = NOX_BITCAST(double, uint64_t, shifted) << 63;
    return NOX_BITCAST(uint64_t, double, NOX_BITCAST(double, uint64_t, nox_fmad(p * u, r, r)) ^ sign);
}

/* An odd function of x, from its value at |x|. That keeps the sign of a zero. */
NOX_INLINE float nox_odd(double value, float x) { return nox_float(nox_bits((float)value) ^ (nox_bits(x) & 1u << 31)); }

NOX_INLINE float nox_sinf(float x) { return nox_odd(nox_sine_of_turns(nox_turns(__builtin_fabsf(x))), x); }
NOX_INLINE float nox_cosf(float x) { return (float)nox_sine_of_turns(nox_turns(__builtin_fabsf(x)) + 0.25); }

NOX_INLINE float nox_tanf(float x) {
    const double turns = nox_turns(__builtin_fabsf(x));
    return nox_odd(nox_sine_of_turns(turns) / nox_sine_of_turns(turns + 0.25), x);
}

NOX_INLINE float nox_atan2f(float y, float x) {
    const float a = __builtin_fabsf(y), b = __builtin_fabsf(x), ratio = nox_minf(a, b) / nox_maxf(a, b);
    const float t = nox_wheref(a == b, nox_wheref(a == 0.0f, 0.0f, 1.0f), ratio);
    const bool is_steep = t > 0.4142135f; /* the series is then taken around pi / 4 */
    const float s = nox_wheref(is_steep, (t - 1.0f) / (t + 1.0f), t), u = s * s;
    float p = nox_fma(nox_fma(nox_fma(1.0f / 17, u, -1.0f / 15), u, 1.0f / 13), u, -1.0f / 11);
    p = nox_fma(nox_fma(nox_fma(nox_fma(p, u, 1.0f / 9), u, -1.0f / 7), u, 1.0f / 5), u, -1.0f / 3);
    const float octant = nox_fma(p * u, s, s) + nox_wheref(is_steep, 0.7853981634f, 0.0f);
    const float quadrant = nox_wheref(a > b, 1.570796327f - octant, octant);
    return __builtin_copysignf(nox_wheref(nox_bits(x) >> 31, 3.141592654f - quadrant, quadrant), y);
}

NOX_INLINE float nox_atanf(float x) { return nox_atan2f(x, 1.0f); }
NOX_INLINE float nox_asinf(float x) { return nox_atan2f(x, __builtin_sqrtf((1.0f - x) * (1.0f + x))); }
NOX_INLINE float nox_acosf(float x) { return nox_atan2f(__builtin_sqrtf((1.0f - x) * (1.0f + x)), x); }

#else
#define nox_powf __builtin_powf
#define nox_sinf __builtin_sinf
#define nox_cosf __builtin_cosf
#define nox_tanf __builtin_tanf
#define nox_atan2f __builtin_atan2f
#define nox_atanf __builtin_atanf
#define nox_asinf __builtin_asinf
#define nox_acosf __builtin_acosf
#endif
