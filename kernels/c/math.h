/* float32 functions without branches or calls, so that the loops around them vectorise.
 *
 * exp, erf, tanh, log, expm1 and log1p are within a relative error of 6e-7, and treat NaN and infinity as libm does.
 * exp gives 0 where the result would be subnormal. The coefficients are minimax fits on the stated ranges. */

#if defined(__FMA__) || defined(__aarch64__)
#define nox_fma __builtin_fmaf
#else
#define nox_fma(a, b, c) ((a) * (b) + (c))
#endif

#define NOX_INF __builtin_inff()
#define NOX_NAN __builtin_nanf("")

NOX_INLINE uint32_t nox_bits(float x) { return NOX_BITCAST(float, uint32_t, x); }
NOX_INLINE float nox_float(uint32_t bits) { return NOX_BITCAST(uint32_t, float, bits); }

/* These pass a NaN on, unlike fmax and fmin. */
NOX_INLINE float nox_maxf(float a, float b) { return nox_float(nox_bits(a > b ? a : b) | -(uint32_t)(a != a)); }
NOX_INLINE float nox_minf(float a, float b) { return nox_float(nox_bits(a < b ? a : b) | -(uint32_t)(a != a)); }
NOX_INLINE double nox_maxd(double a, double b) { return (a > b) | (a != a) ? a : b; }
NOX_INLINE double nox_mind(double a, double b) { return (a < b) | (a != a) ? a : b; }
NOX_INLINE float nox_at_leastf(float x, float bound) { return bound > x ? bound : x; }
NOX_INLINE float nox_at_mostf(float x, float bound) { return bound < x ? bound : x; }
NOX_INLINE double nox_at_leastd(double x, double bound) { return bound > x ? bound : x; }
NOX_INLINE double nox_at_mostd(double x, double bound) { return bound < x ? bound : x; }

/* exp(r) - 1 for |r| <= ln(2) / 2. */
NOX_INLINE float nox_expm1_near_zero(float r) {
    float p = nox_fma(1.390079438e-3f, r, 8.363152866e-3f);
    p = nox_fma(p, r, 4.166685798e-2f);
    p = nox_fma(p, r, 1.666657725e-1f);
    p = nox_fma(p, r, 0.5f);
    return nox_fma(p * r, r, r);
}

NOX_INLINE float nox_expf(float x) {
    const float shifter = 12582912.0f; /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */
    const float shifted = nox_fma(x, 1.442695041f, shifter), n = shifted - shifter;
    const float r = nox_fma(n, -1.428606820e-6f, nox_fma(n, -6.931457520e-1f, x));
    const float y = nox_float(nox_bits(nox_expm1_near_zero(r) + 1.0f) + (nox_bits(shifted) << 23));
    const float saturated = x < 0.0f ? 0.0f : x + NOX_INF;
    return (x > -87.3f) & (x <= 88.72283f) ? y : saturated;
}

NOX_INLINE float nox_expm1f(float x) {
    const float near = nox_expm1_near_zero(x), far = nox_expf(x) - 1.0f;
    return __builtin_fabsf(x) < 0.3466f ? near : far;
}

NOX_INLINE float nox_logf(float x) {
    const bool subnormal = x < 0x1p-126f;
    const uint32_t bits = nox_bits(x * (subnormal ? 0x1p24f : 1.0f));
    const int32_t exponent = (int32_t)(bits - 0x3f3504f3u) >> 23; /* leaves a mantissa between sqrt(1/2) and sqrt(2) */
    const float m = nox_float(bits - ((uint32_t)exponent << 23)), s = (m - 1.0f) / (m + 1.0f), u = s * s;
    const float series = nox_fma(nox_fma(nox_fma(2.0f / 9, u, 2.0f / 7), u, 2.0f / 5), u, 2.0f / 3);
    const float y = nox_fma((float)exponent - (subnormal ? 24.0f : 0.0f), 6.931471806e-1f, nox_fma(series * u, s, s + s));
    const float special = x == 0.0f ? -NOX_INF : x < 0.0f ? NOX_NAN : x;
    return (x > 0.0f) & (x < NOX_INF) ? y : special;
}

NOX_INLINE float nox_log1pf(float x) {
    const float sum = 1.0f + x, y = nox_logf(sum) * (x / (sum - 1.0f)); /* the ratio undoes the rounding of the sum */
    return (sum == 1.0f) | (x == NOX_INF) ? x : y;
}

/* erf and tanh are x * P(x^2) / Q(x^2) up to where they round to 1. */
NOX_INLINE float nox_saturate(float y, float x, float end) {
    return (__builtin_fabsf(x) > end) | (__builtin_fabsf(y) > 1.0f) ? __builtin_copysignf(1.0f, x) : y;
}

NOX_INLINE float nox_erff(float x) {
    const float u = x * x;
    float p = nox_fma(2.050084987e-6f, u, 2.848834231e-4f), q = nox_fma(3.809172783e-5f, u, 1.162541706e-3f);
    p = nox_fma(p, u, 3.765641359e-3f), q = nox_fma(q, u, 1.496926536e-2f);
    p = nox_fma(p, u, 5.274879896e-2f), q = nox_fma(q, u, 1.141093413e-1f);
    p = nox_fma(p, u, 1.904070147e-1f), q = nox_fma(q, u, 5.020765641e-1f);
    p = nox_fma(p, u, 1.128379146f), q = nox_fma(q, u, 1.0f);
    return nox_saturate(x * p / q, x, 3.92f);
}

NOX_INLINE float nox_tanhf(float x) {
    const float u = x * x;
    float p = nox_fma(1.335468416e-8f, u, 2.060910112e-5f), q = nox_fma(7.776568306e-7f, u, 3.285636782e-4f);
    p = nox_fma(p, u, 3.495589370e-3f), q = nox_fma(q, u, 2.587698703e-2f);
    p = nox_fma(p, u, 1.338102672e-1f), q = nox_fma(q, u, 4.671434231e-1f);
    p = nox_fma(p, u, 1.0f), q = nox_fma(q, u, 1.0f);
    return nox_saturate(x * p / q, x, 9.0f);
}

/* 16-bit floats are stored as their bits. Narrowing rounds to the nearest, ties to even. */
NOX_INLINE float nox_from_bfloat16(uint16_t x) { return nox_float((uint32_t)x << 16); }

NOX_INLINE uint16_t nox_to_bfloat16(float x) {
    const uint32_t bits = nox_bits(x);
    return (uint16_t)((x != x ? 0x7fc00000u : bits + 0x7fffu + (bits >> 16 & 1)) >> 16);
}

NOX_INLINE float nox_from_float16(uint16_t x) {
    const uint32_t magnitude = x & 0x7fffu, moved = magnitude << 13;
    const uint32_t normal = moved + (magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u);
    const uint32_t subnormal = nox_bits((float)(int32_t)magnitude * 0x1p-24f);
    return nox_float((magnitude < 0x400u ? subnormal : normal) | (uint32_t)(x & 0x8000u) << 16);
}

NOX_INLINE uint16_t nox_to_float16(float x) {
    const uint32_t bits = nox_bits(x), magnitude = bits & 0x7fffffffu;
    const uint32_t normal = (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1)) >> 13;
    const uint32_t subnormal = nox_bits(nox_float(magnitude) + 0.5f) - 0x3f000000u; /* the addition rounds at 2^-24 */
    const uint32_t huge = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
    return (uint16_t)((magnitude < 0x38800000u ? subnormal : magnitude < 0x47800000u ? normal : huge) | (bits >> 16 & 0x8000u));
}
