/* What the GPU's test programs share. Each defines rig_suite(); rig.c has their main().
 *
 * Under mpirun the ranks are the shards of one replica, on both back ends alike. With --on-cpu, the
 * CPU stands in for the GPU, which tests the tests. A comparison that fails is printed and fails
 * the test at its end, so that one run shows every fault and the shards stay in step. */
#ifndef LLMBATCH_TESTS_GPU_RIG_H
#define LLMBATCH_TESTS_GPU_RIG_H

#include <check.h>

#include "llmbatch/backend/backend.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"

/* Adds the program's tests, and returns its name. */
const char *rig_suite(TCase *tests);

typedef enum { REFERENCE, TESTED, SIDES } Side;

typedef struct {
    const Backend *backend;
    Device *device;
    Blueprint blueprint;
    NumberType type; /* of its activations */
} Rig;

/* Device memory between guard bytes. */
typedef struct {
    void *data;
    int64_t count;
    NumberType type;
} Tensor;

int32_t rig_shards(void);
int32_t rig_shard(void);
Group *rig_group(void);
bool rig_has_gpu(void);

/* With --few, a program runs only its first, small cases: for compute-sanitizer. */
bool rig_runs_all(void);

/* For the devices that are opened from now on; see DeviceOptions. */
void rig_set_node_shards(int32_t count);

/* Connected and prepared. Sizes and limits that `blueprint` leaves at 0 get small values. */
Rig rig_open(Side side, NumberType type, Blueprint blueprint, bool use_graphs);
/* The reference with no peers, so that it adds only this shard's addend. */
Rig rig_open_alone(Blueprint blueprint);
void rig_close(Rig *rig);
int32_t rig_first_id(const Rig *rig);
int32_t rig_id_count(const Rig *rig);

/* Near normal, and exact in both 16-bit types. The caller frees them. */
float *rig_random(uint64_t key, int64_t count, float deviation);

/* With `values` NULL, it is full of NaN. */
Tensor rig_tensor(const Rig *rig, NumberType type, int64_t count, const float *values);
Tensor rig_random_tensor(const Rig *rig, NumberType type, uint64_t key, int64_t count,
                         float deviation);
/* Also checks the guards. The caller frees the values. */
float *rig_read(const Rig *rig, Tensor tensor);

Matrix *rig_matrix(const Rig *rig, MatrixUse use, int64_t rows, int64_t columns,
                   const float *values);
/* As --load-format dummy makes them. */
Matrix *rig_random_matrix(const Rig *rig, MatrixUse use, uint64_t key, int64_t rows,
                          int64_t columns);

StepResults rig_wait(const Rig *rig);
StepResults rig_run(const Rig *rig, const Step *step, ForwardPass *pass, void *context);

/* A step that grows within a Blueprint's limits, and has one block table. */
Step step_create(const Blueprint *blueprint);
void step_clear(Step *step);
void step_free(Step *step);
/* `tokens` may be NULL for zeros, and `blocks` for NO_BLOCK. Returns the span's first token. */
int32_t step_add_span(Step *step, int32_t first_position, int32_t count, const int32_t *tokens,
                      const int32_t *blocks);

void expect(bool holds, const char *format, ...) PRINTF_LIKE(2);

/* The most that rounding to `type` changes a value, as a share of it. */
double rounding_of(NumberType type);

/* Each value may be off by `tolerance` times the sum of its size and its row's root mean square. */
void expect_close(const char *name, const float *values, const float *expected, int64_t rows,
                  int64_t width, double tolerance);

/* For sums whose terms are rounded, and may cancel. `sizes` has the sums of the terms' sizes. */
void expect_sums_close(const char *name, const float *values, const float *expected,
                       const float *sizes, int64_t rows, int64_t width, double tolerance);

void expect_same_bits(const char *name, const void *values, const void *expected, int64_t words);

#endif
