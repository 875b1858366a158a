/* TMA: the tensor maps that describe global memory to it, and its loads of panels. */
#ifndef LLMBATCH_CUDA_COMMON_TMA_SM90_CUH
#define LLMBATCH_CUDA_COMMON_TMA_SM90_CUH

#include <cuda.h>

#include "mma_sm90.cuh"

namespace gpu {

/* Its length, the bytes from one element to the next, and how many elements one load takes. */
struct TensorAxis {
    int64_t size, stride;
    int box;
};

/* The first axis counts bytes, and a load takes one swizzled panel's row of them.
 *
 * The encoder is looked up at run time: the driver's library is not linked, so that the program
 * starts where there is none. */
template <int RANK>
CUtensorMap tensor_map(Device *device, const void *data, const TensorAxis (&axes)[RANK]) {
    static const auto encode = [] {
        void *found = nullptr;
#if CUDART_VERSION >= 12050
        (void)cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                               cudaEnableDefault);
#else
        (void)cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
    }();
    cuuint64_t sizes[RANK], strides[RANK];
    cuuint32_t box[RANK], steps[RANK];
    for (int i = 0; i < RANK; i++) {
        sizes[i] = axes[i].size;
        strides[i] = axes[i].stride;
        box[i] = axes[i].box;
        steps[i] = 1;
    }
    CUtensorMap map = {};
    if (device->failed) {
        return map;
    }
    if (!encode || encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, RANK, const_cast<void *>(data),
                          sizes, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
        fail(device, "the driver cannot describe a matrix; build with HOPPER_KERNELS=0");
    }
    return map;
}

inline CUtensorMap panel_map(Device *device, const void *data, int64_t rows, int64_t row_bytes,
                             int box_rows) {
    return tensor_map(device, data,
                      {{row_bytes, 1, Panel::ROW_BYTES}, {rows, row_bytes, box_rows}});
}

/* Of a panel_map(), the `panel`-th from the left, from `row` down. What lies outside the matrix
 * comes as zeros. The mbarrier at `full` counts the bytes. */
DEVICE_INLINE void tma_load(uint32_t to, const CUtensorMap *from, int panel, int row,
                            uint32_t full) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::"
                 "bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(from), "r"(panel * Panel::ROW_BYTES), "r"(row), "r"(full)
                 : "memory");
}

/* The same for both blocks of a cluster, with one read of L2. */
DEVICE_INLINE void tma_multicast(uint32_t to, const CUtensorMap *from, int panel, int row,
                                 uint32_t full) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::"
                 "bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(from), "r"(panel * Panel::ROW_BYTES), "r"(row), "r"(full), "h"(uint16_t(0b11))
                 : "memory");
}

} // namespace gpu

#endif
