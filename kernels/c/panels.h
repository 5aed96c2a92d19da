/* Reads the parts of a `nox_quantised_panel`. */

#define AHEAD_BYTES 4096

NOX_INLINE vector as_floats(unsigned_integers quantised) { return __builtin_convertvector((integers)quantised, vector); }

NOX_INLINE integers widened(const uint8_t *source) {
    typedef uint8_t bytes __attribute__((vector_size(NOX_LANES), aligned(1), may_alias));
#if defined(__AVX2__) /* gcc does not find this instruction */
    integers result;
    __asm__("vpmovzxbd %1, %0" : "=v"(result) : "m"(*(const bytes *)source));
    return result;
#else
    return __builtin_convertvector(*(const bytes *)source, integers);
#endif
}

NOX_INLINE vector from_halves(const uint16_t *source, const bool is_bfloat16) {
    typedef uint16_t narrow __attribute__((vector_size(NOX_LANES * 2), aligned(2), may_alias));
    vector result;
#if defined(__AVX2__) && defined(__F16C__)
    if (is_bfloat16) __asm__("vpmovzxwd %1, %0\n\tvpslld $16, %0, %0" : "=v"(result) : "m"(*(const narrow *)source));
    else __asm__("vcvtph2ps %1, %0" : "=v"(result) : "m"(*(const narrow *)source));
#elif defined(__aarch64__)
    if (is_bfloat16) __asm__("shll %0.4s, %1.4h, #16" : "=w"(result) : "w"(*(const narrow *)source));
    else __asm__("fcvtl %0.4s, %1.4h" : "=w"(result) : "w"(*(const narrow *)source));
#else
    const unsigned_integers bits = __builtin_convertvector(*(const narrow *)source, unsigned_integers);
    if (is_bfloat16) return (vector)(bits << 16);
    const integers magnitude = (integers)(bits & 0x7fff), is_subnormal = magnitude < 0x400;
    const integers normal = (magnitude << 13) + 0x38000000 + ((magnitude >= 0x7c00) & 0x38000000);
    const integers subnormal = (integers)(__builtin_convertvector(magnitude, vector) * 0x1p-24f);
    result = (vector)((subnormal & is_subnormal) | (normal & ~is_subnormal) | (integers)(bits >> 15 << 31));
#endif
    return result;
}

NOX_INLINE vector zero_points(const nox_quantised_panel *quantised, int64_t at) {
    if (!quantised->zeros) return (vector){0} + (float)quantised->zero;
    return as_floats((unsigned_integers)widened(quantised->zeros + at));
}

NOX_INLINE vector scales(const nox_quantised_panel *quantised, int64_t at) {
    if (quantised->is_bfloat16) return from_halves((const uint16_t *)quantised->scales + at, true);
    return *(const vector *)((const float *)quantised->scales + at);
}

NOX_INLINE void prefetch_parameters(const nox_quantised_panel *quantised, int64_t at, const int vectors) {
    const uintptr_t scale = (uintptr_t)quantised->scales + (at + AHEAD_BYTES / 16) * (quantised->is_bfloat16 ? 2 : 4);
    UNROLLED for (int line = 0; line < vectors * NOX_LANES * 4; line += 64) __builtin_prefetch((const void *)(scale + line));
    if (quantised->zeros) __builtin_prefetch((const void *)((uintptr_t)quantised->zeros + (uintptr_t)at + AHEAD_BYTES / 16));
}
