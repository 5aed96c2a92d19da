/* float32 functions without branches or calls, so that the loops around them vectorise.
 *
 * exp, erf, tanh, log, expm1 and log1p are within a relative error of 6e-7, and treat NaN and infinity as libm does.
 * exp gives 0 where the result would be subnormal. The coefficients are minimax fits on the stated ranges. */

#if defined(__FMA__) || defined(__aarch64__) || defined(__ARM_FEATURE_FMA)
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
NOX_INLINE double nox_maxd(double a, double b) { return ((a > b) | (a != a)) ? a : b; }
NOX_INLINE double nox_mind(double a, double b) { return ((a < b) | (a != a)) ? a : b; }

/* The same for a bound that is no NaN. One that the compiler can see through makes it thread branches instead. */
NOX_INLINE float nox_opaque(float x) {
    uint32_t bits = nox_bits(x);
    __asm__("" : "+r"(bits));
    return nox_float(bits);
}

/* `holds ? a : b`. gcc cannot vectorise that form if `holds` is the same in all lanes and the loop also has narrow types. */
NOX_INLINE int32_t nox_where(bool holds, int32_t a, int32_t b) { return (a & -(int32_t)holds) | (b & ~-(int32_t)holds); }
NOX_INLINE float nox_wheref(bool holds, float a, float b) { return nox_float(nox_where(holds, nox_bits(a), nox_bits(b))); }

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

/* exp(x) = (1 + fraction) * 2^n. `exponent` is n where a float has its exponent. */
typedef struct { float fraction; uint32_t exponent; } nox_power;

NOX_INLINE nox_power nox_split_exp(float x) {
    const float shifter = 12582912.0f; /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */
    const float shifted = nox_fma(x, 1.442695041f, shifter), n = shifted - shifter;
    const float r = nox_fma(n, -1.428606820e-6f, nox_fma(n, -6.931457520e-1f, x));
    return (nox_power){nox_expm1_near_zero(r), nox_bits(shifted) << 23};
}

NOX_INLINE float nox_expf(float x) {
    const nox_power power = nox_split_exp(x);
    const float y = nox_float(nox_bits(power.fraction + 1.0f) + power.exponent);
    const float saturated = x < 0.0f ? 0.0f : x + NOX_INF;
    return ((x > -87.3f) & (x <= 88.72283f)) ? y : saturated;
}

/* exp(x) + offset, for |x| < 87 and an offset of 0 or -1, with no cancellation. */
NOX_INLINE float nox_exp_plus(nox_power power, float offset) {
    const float scale = nox_float(nox_bits(1.0f) + power.exponent);
    return nox_fma(power.fraction, scale, scale + offset);
}

NOX_INLINE float nox_expm1f(float x) {
    const float near = nox_exp_plus(nox_split_exp(x), -1.0f), far = nox_expf(x) - 1.0f;
    return __builtin_fabsf(x) < 17.0f ? __builtin_copysignf(near, x) : far;
}

/* x = mantissa * 2^exponent, with a mantissa between sqrt(1/2) and sqrt(2). */
typedef struct { float mantissa, exponent; } nox_parts;

NOX_INLINE nox_parts nox_split_float(float x) {
    const bool subnormal = x < 0x1p-126f;
    const uint32_t bits = nox_bits(x * (subnormal ? 0x1p24f : 1.0f));
    const int32_t exponent = (int32_t)(bits - 0x3f3504f3u) >> 23;
    return (nox_parts){nox_float(bits - ((uint32_t)exponent << 23)), (float)exponent - (subnormal ? 24.0f : 0.0f)};
}

NOX_INLINE float nox_logf(float x) {
    const nox_parts parts = nox_split_float(x);
    const float s = (parts.mantissa - 1.0f) / (parts.mantissa + 1.0f), u = s * s;
    const float series = nox_fma(nox_fma(nox_fma(2.0f / 9, u, 2.0f / 7), u, 2.0f / 5), u, 2.0f / 3);
    const float y = nox_fma(parts.exponent, 6.931471806e-1f, nox_fma(series * u, s, s + s));
    const float special = x == 0.0f ? -NOX_INF : x < 0.0f ? NOX_NAN : x;
    return ((x > 0.0f) & (x < NOX_INF)) ? y : special;
}

NOX_INLINE float nox_log1pf(float x) {
    const float sum = 1.0f + x, y = nox_logf(sum) * (x / (sum - 1.0f)); /* the ratio undoes the rounding of the sum */
    return ((sum == 1.0f) | (x == NOX_INF)) ? x : y;
}

/* erf and tanh are computed as 1 minus a small tail, so that they are right to the last place near their limits. */
NOX_INLINE float nox_erff(float x) {
    const float a = nox_at_mostf(__builtin_fabsf(x), 3.93f); /* from here on it rounds to 1 */
    float p = nox_fma(7.756214005e-6f, a, -1.041731875e-4f); /* log(erfc(a)) / a */
    p = nox_fma(p, a, 5.849241991e-4f);
    p = nox_fma(p, a, -1.580589843e-3f);
    p = nox_fma(p, a, 7.642522443e-5f);
    p = nox_fma(p, a, 1.919600590e-2f);
    p = nox_fma(p, a, -1.027882397e-1f);
    p = nox_fma(p, a, -6.366184613e-1f);
    p = nox_fma(p, a, -1.128379184f);
    return __builtin_copysignf(nox_exp_plus(nox_split_exp(p * a), -1.0f), x);
}

/* 2^x for x <= 0, to a relative error of 2e-7. It is 0 from `least` down, which is -125 or more. */
NOX_INLINE float nox_exp2_above(float x, float least) {
    const float shifter = 12583039.0f; /* 1.5 * 2^23, and the bias of an exponent */
    const float shifted = x + shifter, f = x - (shifted - shifter);
    float p = nox_fma(1.326473873e-3f, f, 9.671516668e-3f);
    p = nox_fma(p, f, 5.550733753e-2f);
    p = nox_fma(p, f, 2.402224202e-1f);
    p = nox_fma(p, f, 6.931469776e-1f);
    const float y = nox_fma(p, f, 1.0f) * nox_float(nox_bits(shifted) << 23);
    return x <= least ? 0.0f : y;
}

NOX_INLINE float nox_tanhf(float x) {
    const float a = nox_at_mostf(__builtin_fabsf(x), 10.0f);
    const nox_power power = nox_split_exp(-2.0f * a);
    const float tail = nox_exp_plus(power, 0.0f), small = nox_exp_plus(power, -1.0f);
    const bool is_large = a > 0.55f;
    const float ratio = (is_large ? tail + tail : small) / (1.0f + tail);
    return __builtin_copysignf((is_large ? 1.0f : 0.0f) - ratio, x);
}

/* These two are the middles of GELU. Their absolute error is within 2e-7, and where 1 + erf would cancel, far less. */
NOX_INLINE float nox_one_plus_erff(float x) {
    const float a = __builtin_fabsf(x);
    float p = nox_fma(-4.535855565e-5f, a, 4.455073217e-4f); /* log2(erfc(a)) / a, which falls for all a */
    p = nox_fma(p, a, -1.489440666e-3f);
    p = nox_fma(p, a, -7.746310923e-4f);
    p = nox_fma(p, a, 2.825368220e-2f);
    p = nox_fma(p, a, -1.484816155e-1f);
    p = nox_fma(p, a, -9.184163932e-1f);
    p = nox_fma(p, a, -1.627908593f);
    const float tail = nox_exp2_above(p * a, -32.0f);
    return x > 0.0f ? 2.0f - tail : tail;
}

NOX_INLINE float nox_one_plus_tanhf(float x) {
    const float power = nox_exp2_above(__builtin_fabsf(x) * -2.885390082f, -32.0f), tail = (power + power) / (power + 1.0f);
    return x > 0.0f ? 2.0f - tail : tail;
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
