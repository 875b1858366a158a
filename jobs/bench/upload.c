/* Times the copy of weights from host memory to a GPU. */
#include <stdio.h>

#include "gpu/timing.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/thread.h"

enum { REPEATS = 16, SIDE = 8192 };

int main(void) {
    gpu_print_name();
    const Blueprint blueprint = {.hidden_size = SIDE,
                                 .limits = {1, 1, 1, 1, 1, 1, .block_tables = 1}};
    const Gpu gpu = gpu_open(blueprint, false);
    const int64_t bytes = (int64_t)SIDE * SIDE * 2;
    void *data = memset(NEW_ARRAY(char, bytes), 1, (size_t)bytes);
    const MatrixSpec spec = {SIDE, SIDE, USE_EMBEDDING, .type = TYPE_BFLOAT16};
    Matrix *matrix = gpu.backend->matrix_create(gpu.device, &spec);
    const WeightSlice slice = {data, TYPE_BFLOAT16, SIDE, SIDE, .row_stride = SIDE};
    const double start = clock_seconds();
    for (int i = 0; i < REPEATS; i++) {
        gpu.backend->matrix_write(gpu.device, matrix, 0, &slice);
    }
    gpu_synchronize(gpu);
    printf("Weights from host memory: %.1f GB/s\n",
           (double)bytes * REPEATS / (clock_seconds() - start) / 1e9);
    free(data);
    gpu.backend->close(gpu.device);
    return 0;
}
