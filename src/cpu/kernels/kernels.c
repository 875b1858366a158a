/* Chooses the instruction set at run time. */
#include "kernels.h"

const CpuKernels *cpu_kernels(int rank) {
    static const CpuKernels *const sets[] = {
#ifdef __x86_64__
        &cpu_kernels_avx512,
        &cpu_kernels_avx2,
#endif
        &cpu_kernels_portable,
    };
    for (size_t i = 0; i < COUNT_OF(sets); i++) {
        if (!sets[i]->is_supported()) {
            continue;
        }
        if (rank == 0) {
            return sets[i];
        }
        rank--;
    }
    return NULL;
}
