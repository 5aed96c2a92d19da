/* A stable sort of unsigned keys, and the keys that order as numbers do. */

typedef struct { uint64_t key; int64_t position; } __attribute__((may_alias)) nox_entry;

NOX_INLINE uint64_t nox_key_unsigned(uint64_t x) { return x; }
NOX_INLINE uint64_t nox_key_signed(int64_t x) { return (uint64_t)x ^ 1ull << 63; }

/* Adding 0 makes -0 equal to 0. Every NaN gets the greatest key. */
NOX_INLINE uint64_t nox_key_float(float x) {
    const uint32_t bits = nox_bits(x + 0.0f);
    return x != x ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1u << 31;
}

NOX_INLINE uint64_t nox_key_double(double x) {
    const uint64_t bits = NOX_BITCAST(double, uint64_t, x + 0.0);
    return x != x ? UINT64_MAX : bits >> 63 ? ~bits : bits | 1ull << 63;
}

/* Sorts by insertion or, byte by byte, by counting. Returns whichever of the two arrays holds the result. */
static NOX_UNUSED nox_entry *nox_sort(nox_entry *entries, nox_entry *spare, int64_t count) {
    if (count <= 48) {
        for (int64_t i = 1, j; i < count; i++) {
            const nox_entry entry = entries[i];
            for (j = i; j > 0 && entries[j - 1].key > entry.key; j--) entries[j] = entries[j - 1];
            entries[j] = entry;
        }
        return entries;
    }
    uint64_t differing = 0;
    for (int64_t i = 0; i < count; i++) differing |= entries[i].key ^ entries[0].key;
    for (int shift = 0; shift < 64; shift += 8) {
        if (!(differing >> shift & 255)) continue;
        int64_t starts[257] = {0};
        for (int64_t i = 0; i < count; i++) starts[(entries[i].key >> shift & 255) + 1]++;
        for (int digit = 1; digit < 256; digit++) starts[digit] += starts[digit - 1];
        for (int64_t i = 0; i < count; i++) spare[starts[entries[i].key >> shift & 255]++] = entries[i];
        nox_entry *const sorted = spare;
        spare = entries, entries = sorted;
    }
    return entries;
}

/* The candidates for the first `wanted` places of a sort. Whenever there are too many, the worse ones are dropped. */
typedef struct { nox_entry *entries, *spare; int64_t wanted, held; uint64_t worst; } nox_selection;

NOX_INLINE nox_selection nox_select(nox_entry *entries, nox_entry *spare, int64_t wanted) {
    return (nox_selection){entries, spare, nox_max(wanted, 1), 0, UINT64_MAX};
}

/* An entry that ties with the worst is taken, and loses to it in the next sort, which is stable. */
NOX_INLINE void nox_offer(nox_selection *best, nox_entry entry) {
    if (__builtin_expect(entry.key > best->worst, 1)) return;
    best->entries[best->held++] = entry;
    if (best->held < 2 * best->wanted + 64) return;
    const nox_entry *const sorted = nox_sort(best->entries, best->spare, best->held);
    for (int64_t i = 0; i < best->wanted; i++) best->entries[i] = sorted[i];
    best->held = best->wanted, best->worst = sorted[best->wanted - 1].key;
}
