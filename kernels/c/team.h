/* How the threads of one parallel region share a kernel's work, and wait for each other. */

enum { NOX_MOST_QUEUES = 64 }; /* further threads keep to their own shares */

typedef uint64_t nox_word __attribute__((aligned(8))); /* which 32-bit x86 would not be by itself */

/* What they have in common, each in a cache line of its own. A queue holds the tasks that its thread has not yet taken, as
 * their begin and their end in 32 bits each. It is empty between kernels. */
typedef struct {
    struct { nox_word value; } NOX_ALIGNED arrivals, barriers, queues[NOX_MOST_QUEUES];
} nox_meeting;

typedef struct {
    int id, size;
    void *scratch;        /* this thread's own, for arrays too large for its stack */
    int traits;           /* what `nox_traits` gave */
    nox_meeting *meeting; /* null for a team of one */
} nox_team;

NOX_INLINE void *nox_scratch(nox_team team, int64_t offset) { return __builtin_assume_aligned((char *)team.scratch + offset, 64); }

NOX_INLINE void nox_open_meeting(nox_meeting *meeting, int64_t threads) {
    meeting->arrivals.value = meeting->barriers.value = 0;
    for (int64_t id = 0; id < nox_min(threads, NOX_MOST_QUEUES); id++) meeting->queues[id].value = 0;
}

NOX_INLINE nox_range nox_part_of(nox_range whole, int64_t part, int64_t parts) {
    const int64_t length = whole.end - whole.begin;
    return (nox_range){whole.begin + length * part / parts, whole.begin + length * (part + 1) / parts};
}

/* How many threads are worth using for this much work: each should get NOX_GRAIN cycles. */
NOX_INLINE int nox_workers(nox_team team, int64_t cycles) { return (int)nox_max(1, nox_min(team.size, cycles / NOX_GRAIN)); }

/* This thread's part of `count` equal items that take `cycles` in all. */
NOX_INLINE nox_range nox_share(nox_team team, int64_t count, int64_t cycles) {
    const int workers = nox_workers(team, cycles);
    if (team.id >= workers) return (nox_range){0, 0};
    if (workers == 1) return (nox_range){0, count};
    return (nox_range){count * team.id / workers, count * (team.id + 1) / workers};
}

/* The same in pieces, for `for (nox_tasks share = nox_deal(...); nox_next(&share);)`, at most once between two barriers.
 * Cores differ in speed, by design or because they are shared, so a thread that has finished takes from the others' ends. */
typedef struct {
    int64_t begin, end;
    nox_meeting *meeting; /* null if this piece is all */
    int id, size, victims;
} nox_tasks;

#if defined(_OPENMP) && __GCC_ATOMIC_LLONG_LOCK_FREE == 2
#define NOX_HAS_ATOMICS
NOX_INLINE nox_tasks nox_deal(nox_team team, int64_t count, int64_t cycles) {
    const nox_range own = nox_share(team, count, cycles);
    const bool pays = team.size > 1 && team.id < NOX_MOST_QUEUES && count > team.size && count >> 31 == 0 && cycles >= NOX_STEALING_CYCLES * team.size;
    if (pays) __atomic_store_n(&team.meeting->queues[team.id].value, (uint64_t)own.begin << 32 | (uint64_t)own.end, __ATOMIC_RELAXED);
    return (nox_tasks){own.begin, own.end, pays ? team.meeting : 0, team.id, (int)nox_min(team.size, NOX_MOST_QUEUES), 0};
}

static NOX_UNUSED NOX_ONCE bool nox_take_tasks(nox_tasks *tasks) {
    /* Its own queue first, and then up to four others, near and far. */
    for (; tasks->victims < nox_min(tasks->size, 5); tasks->victims++) {
        const int64_t apart = tasks->victims ? 1 + (tasks->victims - 1) * nox_max(tasks->size / 4, 1) : 0;
        nox_word *const queue = &tasks->meeting->queues[(tasks->id + apart) % tasks->size].value;
        for (uint64_t seen = __atomic_load_n(queue, __ATOMIC_RELAXED); seen >> 32 < (uint32_t)seen;) {
            const int64_t begin = (int64_t)(seen >> 32), end = (uint32_t)seen, taken = apart ? (end - begin + 1) / 2 : (end - begin + 2) / 3;
            const uint64_t left = apart ? seen - (uint64_t)taken : seen + ((uint64_t)taken << 32);
            if (!__atomic_compare_exchange_n(queue, &seen, left, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
            tasks->begin = apart ? end - taken : begin, tasks->end = tasks->begin + taken;
            return true;
        }
    }
    return false;
}

NOX_INLINE bool nox_next(nox_tasks *tasks) { return tasks->meeting ? nox_take_tasks(tasks) : !tasks->victims++; }
#else
NOX_INLINE nox_tasks nox_deal(nox_team team, int64_t count, int64_t cycles) {
    const nox_range own = nox_share(team, count, cycles);
    return (nox_tasks){own.begin, own.end, 0, team.id, team.size, 0};
}

NOX_INLINE bool nox_next(nox_tasks *tasks) { return !tasks->victims++; }
#endif

#if defined(NOX_HAS_ATOMICS) && (defined(__unix__) || defined(__APPLE__))
int sched_yield(void);

/* OpenMP's own barrier spins for milliseconds, so where threads must share a core, each step would take a time slice. */
static NOX_UNUSED NOX_ONCE void nox_meet(nox_meeting *meeting, int size) {
    const uint64_t passed = __atomic_load_n(&meeting->barriers.value, __ATOMIC_RELAXED);
    if (__atomic_add_fetch(&meeting->arrivals.value, 1, __ATOMIC_ACQ_REL) == (passed + 1) * (uint64_t)size) {
        __atomic_store_n(&meeting->barriers.value, passed + 1, __ATOMIC_RELEASE);
        return;
    }
    for (int64_t spins = 0; __atomic_load_n(&meeting->barriers.value, __ATOMIC_ACQUIRE) == passed; spins++) {
        if (spins > 500) sched_yield();
#if defined(__x86_64__) || defined(__i386__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
    }
}
#else
NOX_INLINE void nox_meet(NOX_UNUSED nox_meeting *meeting, NOX_UNUSED int size) {
#ifdef _OPENMP
#pragma omp barrier
#endif
}
#endif

/* A team of one may be inside a parallel region of its caller, and must not wait for that. */
NOX_INLINE void nox_barrier(nox_team team) {
    if (team.size > 1) nox_meet(team.meeting, team.size);
}
