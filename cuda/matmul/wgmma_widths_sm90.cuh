/* WGMMAs of many widths whose left operand is in registers, and whose right one lies by rows. */
#ifndef LLMBATCH_CUDA_MATMUL_WGMMA_WIDTHS_SM90_CUH
#define LLMBATCH_CUDA_MATMUL_WGMMA_WIDTHS_SM90_CUH

#include "../common/mma_sm90.cuh"

namespace gpu {

/* Emits nothing. It keeps the compiler from computing them after a wgmma_fence(). */
template <int COUNT> DEVICE_INLINE void fence_operands(uint32_t (&operands)[COUNT][4]) {
#pragma unroll
    for (int i = 0; i < COUNT * 4; i++) {
        asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
    }
}

/* Inline PTX numbers its outputs first. So the operands pass as outputs too, which gives them the
 * same numbers at every width. */
#define OF_CHUNK(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define OF_16(i) OF_CHUNK(i), OF_CHUNK(i + 1)
#define OF_32(i) OF_16(i), OF_16(i + 2)
#define OF_64(i) OF_32(i), OF_32(i + 4)
#define NAMES_16 "%5, %6, %7, %8, %9, %10, %11, %12"
#define NAMES_32 NAMES_16 ", %13, %14, %15, %16, %17, %18, %19, %20"
#define NAMES_48 NAMES_32 ", %21, %22, %23, %24, %25, %26, %27, %28"
#define NAMES_64 NAMES_48 ", %29, %30, %31, %32, %33, %34, %35, %36"
#define NAMES_96                                                                                   \
    NAMES_64 ", %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52"
#define NAMES_128                                                                                  \
    NAMES_96 ", %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68"
#define NAMES_160                                                                                  \
    NAMES_128 ", %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84"
#define NAMES_192                                                                                  \
    NAMES_160 ", %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100"
#define OF_TYPE(type, width, ...)                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type               \
                 " {" NAMES_##width "}, {%0, %1, %2, %3}, %4, 1, 1, 1, 0;"                         \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), __VA_ARGS__)
#define AT_WIDTH(width, ...)                                                                       \
    if constexpr (WIDTH == width && IS_BFLOAT16<T>) {                                              \
        OF_TYPE("bf16", width, __VA_ARGS__);                                                       \
    } else if constexpr (WIDTH == width) {                                                         \
        OF_TYPE("f16", width, __VA_ARGS__);                                                        \
    }

/* sums[64, WIDTH] += a[64, 16] * b[WIDTH, 16]'. Any further sums stay as they are. */
template <class T, int WIDTH, int CHUNKS>
DEVICE_INLINE void wgmma_against_rows(float (&sums)[CHUNKS][4], uint32_t (&a)[4], uint64_t b) {
    static_assert(WIDTH <= MIN(8 * CHUNKS, 192) && WIDTH % (WIDTH <= 64 ? 16 : 32) == 0);
    AT_WIDTH(16, OF_16(0))
    AT_WIDTH(32, OF_32(0))
    AT_WIDTH(48, OF_32(0), OF_16(4))
    AT_WIDTH(64, OF_64(0))
    AT_WIDTH(96, OF_64(0), OF_32(8))
    AT_WIDTH(128, OF_64(0), OF_64(8))
    AT_WIDTH(160, OF_64(0), OF_64(8), OF_32(16))
    AT_WIDTH(192, OF_64(0), OF_64(8), OF_64(16))
}

#undef AT_WIDTH
#undef OF_TYPE
#undef NAMES_192
#undef NAMES_160
#undef NAMES_128
#undef NAMES_96
#undef NAMES_64
#undef NAMES_48
#undef NAMES_32
#undef NAMES_16
#undef OF_64
#undef OF_32
#undef OF_16
#undef OF_CHUNK

} // namespace gpu

#endif
