/* What Hopper's warp-specialised kernels have in common: WGMMA, the asynchronous MMA that a
 * warpgroup of four warps issues; its descriptors of operands in shared memory; and the mbarriers
 * between one producer warpgroup and two consumer warpgroups. */
#ifndef LLMBATCH_CUDA_COMMON_MMA_SM90_CUH
#define LLMBATCH_CUDA_COMMON_MMA_SM90_CUH

#include <cuda_fp8.h>

#include "shared_rows.cuh"

namespace gpu {

constexpr int WARPGROUP_THREADS = 4 * WARP;
constexpr int WARPGROUP_ROWS = 4 * MMA_ROWS;
constexpr int CONSUMER_WARPS = 8;
constexpr int THREADS = CONSUMER_WARPS * WARP + WARPGROUP_THREADS;

/* An operand lies in panels of 128 bytes a row, swizzled as SharedRows<64> and as TMA writes them.
 * The hardware swizzles by address, so a panel starts at a multiple of eight rows. */
using Panel = SharedRows<64>;
constexpr int PANEL_COLUMNS = 64;
constexpr int PANEL_ALIGNMENT = 8 * Panel::ROW_BYTES;

/* The dynamic shared memory, aligned for panels. A launch asks for PANEL_ALIGNMENT bytes extra. */
template <class Storage> DEVICE_INLINE Storage &aligned_shared() {
    extern __shared__ __align__(128) char shared[];
    uint32_t padding = -shared_address(shared) % PANEL_ALIGNMENT;
    return *reinterpret_cast<Storage *>(shared + padding);
}

/* The mbarriers of a buffer that producers fill and consumers empty, again and again. `use` counts
 * those times from 0, and its parity is the barrier's phase. A new buffer counts as empty. */
struct BufferBarriers {
    uint64_t full, empty;

    DEVICE_INLINE void set_up(int producers, int consumers) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&full)),
                     "r"(producers));
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&empty)),
                     "r"(consumers));
    }

    DEVICE_INLINE void await_full(uint32_t use) {
        await(&full, use % 2);
    }

    DEVICE_INLINE void await_empty(uint32_t use) {
        await(&empty, (use + 1) % 2);
    }

    /* The arrival of a producer whose TMA loads will bring that many bytes. */
    DEVICE_INLINE void expect_bytes(int bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&full)),
            "r"(bytes)
            : "memory");
    }

    /* The arrival of a consumer warp, at this barrier in every block of its cluster. */
    DEVICE_INLINE void release(int cluster) {
        const uint32_t lane = threadIdx.x % WARP;
        if (int(lane) < cluster) {
            asm volatile(
                "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
                "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(&empty)),
                "r"(lane)
                : "memory");
        }
    }

  private:
    static DEVICE_INLINE void await(uint64_t *barrier, uint32_t parity) {
        asm volatile("{ .reg .pred done;\n"
                     "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
                     "@!done bra again; }" ::"r"(shared_address(barrier)),
                     "r"(parity)
                     : "memory");
    }
};

DEVICE_INLINE void sync_cluster() {
    __syncwarp();
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* Warp specialisation. The block's last warpgroup produces, and gives most of its registers to the
 * consumers, which hold the accumulators. */
template <class Produce, class Consume>
DEVICE_INLINE void specialize_warps(Produce produce, Consume consume) {
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); /* so the compiler sees it uniform */
    if (warp < CONSUMER_WARPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
        consume(warp);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        produce();
    }
}

/* The fields, in units of 16 bytes: the address from bit 0, the step to the next panel from bit 16,
 * and the step to the next eight rows from bit 32. The second matters only where one WGMMA spans
 * several panels. */
DEVICE_INLINE uint64_t wgmma_descriptor(uint32_t address, uint32_t panel_bytes = CHUNK_BYTES) {
    constexpr uint64_t SWIZZLE_128_BYTES = 1ULL << 62;
    return SWIZZLE_128_BYTES | uint64_t(PANEL_ALIGNMENT / CHUNK_BYTES) << 32 |
           panel_bytes / CHUNK_BYTES << 16 | (address & 0x3ffff) / CHUNK_BYTES;
}

/* Adds to the address alone, which spares a 64-bit addition. */
DEVICE_INLINE uint64_t advance_descriptor(uint64_t operand, uint32_t bytes) {
    return (operand & ~0xffffffffULL) | (uint32_t(operand) + bytes / CHUNK_BYTES);
}

DEVICE_INLINE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE_INLINE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int STILL_PENDING> DEVICE_INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
}

/* Emits nothing. The compiler cannot see that a WGMMA in flight writes these registers, so this
 * keeps it from moving their uses across a fence or a wait. */
template <int CHUNKS> DEVICE_INLINE void fence_registers(float (&sums)[CHUNKS][4]) {
#pragma unroll
    for (int i = 0; i < CHUNKS * 4; i++) {
        asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
    }
}

/* Inline PTX must name every accumulator register, up to 128 of them. */
#define SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 1), SUMS_4(i + 2), SUMS_4(i + 3)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 4), SUMS_16(i + 8), SUMS_16(i + 12)
#define FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_20 FIRST_16 ", %16, %17, %18, %19"
#define FIRST_24 FIRST_20 ", %20, %21, %22, %23"
#define FIRST_32 FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_40 FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FIRST_64                                                                                   \
    FIRST_40 ", %40, %41, %42, %43, %44, %45, %46, %47, "                                          \
             "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SECOND_64                                                                                  \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "             \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "             \
    "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, "   \
    "%127"
#define WGMMA_OF(type, shape, adds, operands, ...)                                                 \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;\n"                             \
                 "wgmma.mma_async.sync.aligned." shape ".f32." type "." type " " operands "; }"    \
                 : __VA_ARGS__)
#define WGMMA(...)                                                                                 \
    if constexpr (IS_BFLOAT16<T>) {                                                                \
        WGMMA_OF("bf16", __VA_ARGS__);                                                             \
    } else {                                                                                       \
        WGMMA_OF("f16", __VA_ARGS__);                                                              \
    }
#define WGMMA_SHARED(width, flag, operands, ...)                                                   \
    if constexpr (IS_FP8<T>) {                                                                     \
        WGMMA_OF("e4m3", "m64n" width "k32", flag, operands ", adds, 1, 1", __VA_ARGS__            \
                 : "l"(a), "l"(b), "r"(int(adds)));                                                \
    } else {                                                                                       \
        WGMMA("m64n" width "k16", flag, operands ", adds, 1, 1, 0, 0", __VA_ARGS__                 \
              : "l"(a), "l"(b), "r"(int(adds)))                                                    \
    }

template <class T> constexpr bool IS_FP8 = std::is_same_v<T, __nv_fp8_e4m3>;

/* The depth of one WGMMA: 16 values of 16 bits, or 32 of FP8. */
constexpr int WGMMA_DEPTH_BYTES = 2 * CHUNK_BYTES;

/* sums[64, 8 * CHUNKS] = a * b', added to what is there if `adds`. Both operands are in shared
 * memory. Each warp has 16 rows of the sums, as the fragments that mma.cuh draws. */
template <class T, int CHUNKS>
DEVICE_INLINE void wgmma_from_shared(float (&sums)[CHUNKS][4], uint64_t a, uint64_t b, bool adds) {
    if constexpr (CHUNKS == 2) {
        WGMMA_SHARED("16", "%10", "{" FIRST_8 "}, %8, %9", SUMS_4(0), SUMS_4(1))
    } else if constexpr (CHUNKS == 4) {
        WGMMA_SHARED("32", "%18", "{" FIRST_16 "}, %16, %17", SUMS_16(0))
    } else if constexpr (CHUNKS == 5) {
        WGMMA_SHARED("40", "%22", "{" FIRST_20 "}, %20, %21", SUMS_16(0), SUMS_4(4))
    } else if constexpr (CHUNKS == 6) {
        WGMMA_SHARED("48", "%26", "{" FIRST_24 "}, %24, %25", SUMS_16(0), SUMS_4(4), SUMS_4(5))
    } else if constexpr (CHUNKS == 8) {
        WGMMA_SHARED("64", "%34", "{" FIRST_32 "}, %32, %33", SUMS_16(0), SUMS_16(4))
    } else if constexpr (CHUNKS == 10) {
        WGMMA_SHARED("80", "%42", "{" FIRST_40 "}, %40, %41", SUMS_16(0), SUMS_16(4), SUMS_4(8),
                     SUMS_4(9))
    } else if constexpr (CHUNKS == 16) {
        WGMMA_SHARED("128", "%66", "{" FIRST_64 "}, %64, %65", SUMS_64(0))
    } else {
        static_assert(CHUNKS == 32);
        WGMMA_SHARED("256", "%130", "{" FIRST_64 ", " SECOND_64 "}, %128, %129", SUMS_64(0),
                     SUMS_64(16))
    }
}

/* sums[64, 128] += a[64, 16] * b[16, 128], with `a` in registers. */
template <class T>
DEVICE_INLINE void wgmma_from_registers(float (&sums)[16][4], const uint32_t (&a)[4], uint64_t b) {
    WGMMA("m64n128k16", "1", "{" FIRST_64 "}, {%64, %65, %66, %67}, %68, adds, 1, 1, 1", SUMS_64(0)
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

#undef WGMMA_SHARED
#undef WGMMA
#undef WGMMA_OF
#undef SECOND_64
#undef FIRST_64
#undef FIRST_40
#undef FIRST_32
#undef FIRST_24
#undef FIRST_20
#undef FIRST_16
#undef FIRST_8
#undef SUMS_64
#undef SUMS_16
#undef SUMS_4

} // namespace gpu

#endif
