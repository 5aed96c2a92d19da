/* The entry points: one for each straight run of kernels. Each is one parallel region, with a barrier between steps. */

#ifdef _OPENMP
int omp_get_thread_num(void), omp_get_num_threads(void);
#else
#define omp_get_thread_num() 0
#define omp_get_num_threads() 1
#endif

#define NOX_THREAD_SCRATCH_BYTES 0ll

#include <time.h>

/* Mirrors `Frame` in the Python module. */
typedef struct {
    int64_t threads;
    int64_t *clock; /* null, or where to put the nanoseconds that each step of the run takes */
    int64_t strayed, stray_offset;
    char *arena, *weights, *scratch;
    char *at_x;
    int64_t dim_n;
    char *at_loss;
} nox_frame;

#define ARENA(offset) ((void *)(frame->arena + (offset)))
#define WEIGHT(offset) ((void *)(frame->weights + (offset)))

/* Offsets in the arena on cpu, in bytes. */
static const int64_t WEIGHT_AT = 0;
static const int64_t OPTIMIZER_0_SETTINGS_AT = 256;
static const int64_t OPTIMIZER_0_STEPS_AT = 512;
static const int64_t WEIGHT_MOMENTUM_BUFFER_AT = 768;
static const int64_t FAULTS_AT = 1024;
static const int64_t MEAN_AT = 1280;
static const int64_t MUL_GRAD_AT = 1280;
static const int64_t WEIGHT_UPDATE_2_AT = 1280;
static const int64_t MEAN_1_AT = 1536;
static const int64_t MUL_GRAD_1_AT = 1536;
static const int64_t OPTIMIZER_AT = 1536;
static const int64_t MEAN_2_AT = 1792;

static int traits;
static __attribute__((constructor)) void find_traits(void) { traits = nox_traits(); }

NOX_INLINE int64_t nox_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

/* Ends a step. */
static __attribute__((unused)) NOX_ONCE void nox_step(nox_team team, int64_t *clock, int64_t *since, int step) {
    nox_barrier(team);
    if (clock && team.id == 0) {
        const int64_t now = nox_now();
        clock[step] = now - *since;
        *since = now;
    }
}

static __attribute__((unused)) NOX_ONCE void nox_run(void (*steps)(nox_team, const nox_frame *), nox_frame *frame, int64_t cycles) {
    if (frame->threads > 1 && cycles >= 4 * NOX_GRAIN) {
        nox_meeting meeting;
        nox_open_meeting(&meeting, frame->threads);
#pragma omp parallel num_threads(frame->threads)
        {
            const int id = omp_get_thread_num();
            steps((nox_team){id, omp_get_num_threads(), frame->scratch + id * NOX_THREAD_SCRATCH_BYTES, traits, &meeting}, frame);
        }
    } else {
        steps((nox_team){0, 1, frame->scratch, traits, 0}, frame);
    }
}

NOX_KERNEL void mul_sub_sum_kernel(nox_team team, const float *in0, const float *in1, float *out0, int64_t dim_d0);
NOX_KERNEL void cast_kernel(nox_team team, float *out0, int64_t dim_n);
NOX_KERNEL void div_sub_ne_cast_kernel(nox_team team, const float *in0, const float *in1, float *out0, int64_t *out1, int64_t dim_first_fault);
NOX_KERNEL void div_mul_sub_add_kernel(nox_team team, const float *in0, const float *in1, const float *in2, float *out0, int64_t dim_d0);
NOX_KERNEL void cast_eq_sub_where_kernel(nox_team team, const int64_t *in0, const double *in1, const float *in2, const float *in3, const float *in4, float *out0);
NOX_KERNEL void cast_mul_sub_kernel(nox_team team, const double *in0, const float *in1, const float *in2, float *out0);
NOX_KERNEL void add_kernel(nox_team team, const int64_t *in0, int64_t *out0);
NOX_KERNEL void copy_kernel(nox_team team, const int64_t *in0, int64_t *out0);

static void run_0_steps(nox_team team, const nox_frame *frame) {
    int64_t since = frame->clock ? nox_now() : 0;
    // mul, sub, square, mean
    mul_sub_sum_kernel(team, (void *)frame->at_x, ARENA(WEIGHT_AT), ARENA(MEAN_AT), (frame->dim_n + 1) / 2);
    nox_step(team, frame->clock, &since, 0);
}

void run_0(nox_frame *frame) { nox_run(run_0_steps, frame, 0); }

static void run_1_steps(nox_team team, const nox_frame *frame) {
    int64_t since = frame->clock ? nox_now() : 0;
    // mean
    cast_kernel(team, ARENA(MEAN_2_AT), frame->dim_n);
    nox_step(team, frame->clock, &since, 0);
}

void run_1(nox_frame *frame) { nox_run(run_1_steps, frame, 0); }

static void run_2_steps(nox_team team, const nox_frame *frame) {
    int64_t since = frame->clock ? nox_now() : 0;
    // mean, loss
    div_sub_ne_cast_kernel(team, ARENA(MEAN_1_AT), ARENA(MEAN_2_AT), (void *)frame->at_loss, ARENA(FAULTS_AT), 0);
    nox_step(team, frame->clock, &since, 0);
    // mean_grad, mul, 2 more, mul_grad
    div_mul_sub_add_kernel(team, ARENA(MEAN_2_AT), (void *)frame->at_x, ARENA(WEIGHT_AT), ARENA(MUL_GRAD_AT),
        (frame->dim_n + 1) / 2);
    nox_step(team, frame->clock, &since, 1);
}

void run_2(nox_frame *frame) { nox_run(run_2_steps, frame, 0); }

static void run_3_steps(nox_team team, const nox_frame *frame) {
    int64_t since = frame->clock ? nox_now() : 0;
    // optimizer, weight.update, mul_grad
    cast_eq_sub_where_kernel(team, ARENA(OPTIMIZER_0_STEPS_AT), ARENA(OPTIMIZER_0_SETTINGS_AT), ARENA(WEIGHT_AT),
        ARENA(WEIGHT_MOMENTUM_BUFFER_AT), ARENA(MUL_GRAD_1_AT), ARENA(WEIGHT_MOMENTUM_BUFFER_AT));
    nox_step(team, frame->clock, &since, 0);
    // weight.update
    cast_mul_sub_kernel(team, ARENA(OPTIMIZER_0_SETTINGS_AT), ARENA(WEIGHT_MOMENTUM_BUFFER_AT), ARENA(WEIGHT_AT),
        ARENA(WEIGHT_UPDATE_2_AT));
    nox_step(team, frame->clock, &since, 1);
}

void run_3(nox_frame *frame) { nox_run(run_3_steps, frame, 0); }

static void run_4_steps(nox_team team, const nox_frame *frame) {
    int64_t since = frame->clock ? nox_now() : 0;
    // optimizer
    add_kernel(team, ARENA(OPTIMIZER_0_STEPS_AT), ARENA(OPTIMIZER_AT));
    nox_step(team, frame->clock, &since, 0);
    copy_kernel(team, ARENA(OPTIMIZER_AT), ARENA(OPTIMIZER_0_STEPS_AT));
    nox_step(team, frame->clock, &since, 1);
}

void run_4(nox_frame *frame) { nox_run(run_4_steps, frame, 0); }
