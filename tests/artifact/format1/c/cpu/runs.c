/* The entry points: one for each straight run of kernels. Each is one parallel region, with a barrier between steps. */

#ifdef _OPENMP
int omp_get_thread_num(void), omp_get_num_threads(void);
#define NOX_TEAM ((nox_team){omp_get_thread_num(), omp_get_num_threads()})
#else
#define NOX_TEAM ((nox_team){0, 1})
#endif

#include <time.h>

/* Mirrors `Frame` in the Python module. */
typedef struct {
    int64_t threads;
    int64_t *clock; /* null, or where to put the nanoseconds that each step of the run takes */
    int64_t strayed, stray_offset;
    char *arena;
    char *weights;
    char *at_picked;
    char *at_sum_1;
    char *at_at;
    int64_t dim_N;
} nox_frame;

NOX_INLINE int64_t nox_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

/* Ends a step. */
static __attribute__((noinline, unused)) void nox_step(nox_team team, int64_t *clock, int64_t *since, int step) {
    if (team.size > 1) {
#pragma omp barrier
    }
    if (clock && team.id == 0) {
        const int64_t now = nox_now();
        clock[step] = now - *since;
        *since = now;
    }
}

static __attribute__((unused)) void nox_run(void (*steps)(nox_team, const nox_frame *), nox_frame *frame, int64_t cycles) {
    if (frame->threads > 1 && cycles >= 4 * NOX_GRAIN) {
#pragma omp parallel num_threads(frame->threads)
        steps(NOX_TEAM, frame);
    } else {
        steps((nox_team){0, 1}, frame);
    }
}

NOX_KERNEL void gather_exp_sum_add_kernel(nox_team team, const float *in0, const float *in1, const int64_t *in2, float *out0, float *out1, int64_t *out2, int64_t dim_N, int64_t dim_first_fault);
NOX_KERNEL void copy_kernel(nox_team team, const float *in0, float *out0);

static void run_0_steps(nox_team team, const nox_frame *frame) {
    int64_t since = frame->clock ? nox_now() : 0;
    gather_exp_sum_add_kernel(team, (void *)(frame->weights + 0), (void *)(frame->arena + 0), (void *)frame->at_at, (void *)frame->at_sum_1, (void *)frame->at_picked, (void *)(frame->arena + 256), frame->dim_N, 0);
    nox_step(team, frame->clock, &since, 0);
}

void run_0(nox_frame *frame) { nox_run(run_0_steps, frame, 0); }

static void run_1_steps(nox_team team, const nox_frame *frame) {
    int64_t since = frame->clock ? nox_now() : 0;
    copy_kernel(team, (void *)frame->at_sum_1, (void *)(frame->arena + 0));
    nox_step(team, frame->clock, &since, 0);
}

void run_1(nox_frame *frame) { nox_run(run_1_steps, frame, 0); }
