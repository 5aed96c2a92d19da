/* The entry points: one for each straight run of kernels. Each is one parallel region, with a barrier between steps. */

#ifdef _OPENMP
int omp_get_thread_num(void), omp_get_num_threads(void);
#else
#define omp_get_thread_num() 0
#define omp_get_num_threads() 1
#endif

#define NOX_THREAD_SCRATCH_BYTES 40064ll

#include <time.h>

/* Mirrors `Frame` in the Python module. */
typedef struct {
    int64_t threads;
    int64_t *clock; /* null, or where to put the nanoseconds that each step of the run takes */
    int64_t strayed, stray_offset;
    char *arena, *weights, *scratch;
    char *at_x;
    char *at_classes;
    char *at_noise;
    int64_t dim_n;
} nox_frame;

#define ARENA(offset) ((void *)(frame->arena + (offset)))
#define WEIGHT(offset) ((void *)(frame->weights + (offset)))

/* Offsets in the arena on cpu, in bytes. */
static const int64_t LEVEL_AT = 0;
static const int64_t NOX_DRAWS_AT = 256;
static const int64_t NOX_KEY_AT = 512;
static const int64_t MUL_AT = 768;
static const int64_t RAND_AT = 1024;

/* Offsets in the weights on cpu, in bytes. */
static const int64_t CONSTANT_AT = 0;

NOX_INLINE int64_t nox_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

/* Ends a step. */
static __attribute__((unused)) NOX_ONCE void nox_step(nox_team team, int64_t *clock, int64_t *since, int step) {
    if (team.size > 1) {
#pragma omp barrier
    }
    if (clock && team.id == 0) {
        const int64_t now = nox_now();
        clock[step] = now - *since;
        *since = now;
    }
}

static __attribute__((unused)) NOX_ONCE void nox_run(void (*steps)(nox_team, const nox_frame *), nox_frame *frame, int64_t cycles) {
    if (frame->threads > 1 && cycles >= 4 * NOX_GRAIN) {
#pragma omp parallel num_threads(frame->threads)
        {
            const int id = omp_get_thread_num();
            steps((nox_team){id, omp_get_num_threads(), frame->scratch + id * NOX_THREAD_SCRATCH_BYTES}, frame);
        }
    } else {
        steps((nox_team){0, 1, frame->scratch}, frame);
    }
}

NOX_KERNEL void tanh_amax_sub_exp_kernel(nox_team team, const float *in0, float *out0, int64_t dim_n);
NOX_KERNEL void cast_add_mul_shr_kernel(nox_team team, const int64_t *in0, const int64_t *in1, const uint64_t *in2, float *out0);
NOX_KERNEL void mul_kernel(nox_team team, const float *in0, float *out0);
NOX_KERNEL void add_kernel(nox_team team, const int64_t *in0, int64_t *out0);
NOX_KERNEL void copy_kernel(nox_team team, const float *in0, float *out0);
NOX_KERNEL void copy_kernel_1(nox_team team, const int64_t *in0, int64_t *out0);

static void run_0_steps(nox_team team, const nox_frame *frame) {
    int64_t since = frame->clock ? nox_now() : 0;
    // tanh, softmax
    tanh_amax_sub_exp_kernel(team, (void *)frame->at_x, (void *)frame->at_classes, frame->dim_n);
    nox_step(team, frame->clock, &since, 0);
    // rand
    cast_add_mul_shr_kernel(team, ARENA(NOX_KEY_AT), ARENA(NOX_DRAWS_AT), WEIGHT(CONSTANT_AT), (void *)frame->at_noise);
    nox_step(team, frame->clock, &since, 1);
    // mul
    mul_kernel(team, ARENA(LEVEL_AT), ARENA(MUL_AT));
    nox_step(team, frame->clock, &since, 2);
    // rand
    add_kernel(team, ARENA(NOX_DRAWS_AT), ARENA(RAND_AT));
    nox_step(team, frame->clock, &since, 3);
}

void run_0(nox_frame *frame) { nox_run(run_0_steps, frame, frame->dim_n * 28125 / 2); }

static void run_1_steps(nox_team team, const nox_frame *frame) {
    int64_t since = frame->clock ? nox_now() : 0;
    copy_kernel(team, ARENA(MUL_AT), ARENA(LEVEL_AT));
    nox_step(team, frame->clock, &since, 0);
    copy_kernel_1(team, ARENA(RAND_AT), ARENA(NOX_DRAWS_AT));
    nox_step(team, frame->clock, &since, 1);
}

void run_1(nox_frame *frame) { nox_run(run_1_steps, frame, 0); }
