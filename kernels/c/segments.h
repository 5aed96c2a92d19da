/* Ragged batches. Every thread walks all the segments twice: to add up their work, and to do its share of it. */

/* The segment after `before`, which ends at `offset`. Whatever the offsets, segments lie in turn within `total` rows. */
NOX_INLINE nox_range nox_next_segment(nox_range before, int64_t offset, int64_t total) {
    return (nox_range){before.end, nox_min(nox_max(offset, before.end), total)};
}

/* This thread's part of the next `tasks`, each of a positive `cost`: those that begin within its share of the work.
 * `share` counts from the first of these tasks, and afterwards from the end of the last. */
NOX_INLINE nox_range nox_take(nox_range *share, int64_t tasks, int64_t cost) {
    const int64_t work = tasks * cost, begin = nox_max(share->begin, 0), end = nox_min(share->end, work);
    share->begin -= work, share->end -= work;
    return begin < end ? (nox_range){nox_ceil_div(begin, cost), nox_ceil_div(end, cost)} : (nox_range){0, 0};
}

/* Roughly the cycles of one block of queries of a segment's attention, on average. `head_dim` is a key's and a value's. */
NOX_INLINE int64_t nox_block_cycles(nox_range queries, nox_range keys, int64_t width, int64_t head_dim) {
    const int64_t count = queries.end - queries.begin, blocks = nox_max(nox_ceil_div(count, width), 1);
    return 200 + nox_ceil_div(count, NOX_LANES) * (keys.end - keys.begin + 8) * (head_dim + 24) / (2 * blocks);
}
