/* One output tile of a TiledGemm, on any card: which rows and weights it takes, and its epilogue.
 * The sums are the accumulator fragments that mma.cuh draws. */
#ifndef LLMBATCH_CUDA_MATMUL_GEMM_TILE_CUH
#define LLMBATCH_CUDA_MATMUL_GEMM_TILE_CUH

#include "../common/shared_rows.cuh"
#include "tiled_gemm.h"

namespace gpu {

/* Grouped rasterisation. Tiles are taken down a band of this many row tiles before moving across,
 * so the band's input stays in L2 while the weights stream past once. */
constexpr int BAND = 16;

struct TilePlace {
    int down, across;
};

/* Of the tile that is taken `index`-th. */
DEVICE_INLINE TilePlace rasterize(int index, int tiles_down, int tiles_across, int band) {
    int first = index / (band * tiles_across) * band;
    int height = min(band, tiles_down - first);
    int within = index - first * tiles_across;
    return {first + within % height, within / height};
}

DEVICE_INLINE int row_tile_count(const TiledGemm &gemm) {
    return gemm.groups.tiles ? __ldcg(gemm.groups.tile_count)
                             : (gemm.rows + gemm.tile_rows - 1) / gemm.tile_rows;
}

/* Groups are read from L2, as a kernel that starts early may find an earlier layer's in L1. */
DEVICE_INLINE RowTile row_tile(const TiledGemm &gemm, int down) {
    if (gemm.groups.tiles) {
        const RowTile &tile = gemm.groups.tiles[down];
        return {__ldcg(&tile.first), __ldcg(&tile.count), __ldcg(&tile.first_weight_row)};
    }
    int first = down * gemm.tile_rows;
    return {first, min(gemm.tile_rows, gemm.rows - first), 0};
}

/* GATE_CLAMPED, with its factor. NaN stays, as it would not with fminf(). */
DEVICE_INLINE float clamped_gate(float g, float up) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(g) : "f"(GATE_LIMIT));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(GATE_LIMIT));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(-GATE_LIMIT));
    float sigmoid = 1 + power_of_two(-LOG2_E * GATE_SLOPE * g);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
    return fmaf(g, up, g) * sigmoid;
}

/* A RowTile of the input against WIDTH rows of the weights, which come in two halves. With a
 * gated epilogue they are the gate and the up rows of the same outputs, so that one thread has both
 * sums; otherwise they are neighbours. */
template <int WIDTH> struct GemmTile {
    static constexpr int HALF = WIDTH / 2;
    /* A tile whose halves are not whole chunks only stores floats, without a bias. */
    static constexpr bool HAS_EVERY_EPILOGUE = HALF % 8 == 0;
    using Staging = SharedRows<MAX(HALF, 64)>;
    static constexpr int STAGING_BYTES = MMA_ROWS * Staging::ROW_BYTES;
    /* A warp's 16 rows, in chunks of 8 columns. */
    using Sums = float[WIDTH / 8][4];

    const TiledGemm &gemm;
    RowTile rows;
    int first_column;

    static __host__ __device__ int tiles_across(const TiledGemm &gemm) {
        return int(divide_up(gemm.outputs, gemm.epilogue == Epilogue::GATED ? HALF : WIDTH));
    }

    DEVICE_INLINE GemmTile(const TiledGemm &gemm, TilePlace place)
        : gemm(gemm), rows(row_tile(gemm, place.down)),
          first_column(place.across * (is_gated() ? HALF : WIDTH)) {
    }

    DEVICE_INLINE bool is_gated() const {
        return gemm.epilogue == Epilogue::GATED;
    }

    /* A half's first column of the output and first row of the weights; either may be too large. */
    DEVICE_INLINE int column(int half) const {
        return first_column + (is_gated() ? 0 : half * HALF);
    }
    DEVICE_INLINE int weight_row(int half) const {
        return rows.first_weight_row + first_column + half * (is_gated() ? gemm.outputs : HALF);
    }

    /* `staging` is the warp's own STAGING_BYTES of shared memory. */
    template <class T>
    DEVICE_INLINE void run_epilogue(Sums &sums, Gate gate, int warp_row, char *staging) const {
        if constexpr (HAS_EVERY_EPILOGUE) {
            run_any_epilogue<T>(sums, gate, warp_row, staging);
        } else {
            store_floats(sums, warp_row);
        }
    }

  private:
    template <class T>
    DEVICE_INLINE void run_any_epilogue(Sums &sums, Gate gate, int warp_row, char *staging) const {
        if (is_gated()) {
            round_sums<T>(sums);
        }
        if (gemm.bias) {
            add_bias(sums);
        }
        if (gemm.epilogue == Epilogue::FLOATS || gemm.epilogue == Epilogue::ADDED_TO_FLOATS) {
            store_floats(sums, warp_row);
            return;
        }
        if (!is_gated()) {
            store<T, 1>(sums, warp_row, staging);
        } else if (gemm.gate == GATE_CLAMPED) {
            apply_gate(sums, [](float g, float up) { return clamped_gate(g, up); });
        } else {
            apply_gate(sums, [&](float g, float up) { return up * gate(g); });
        }
        store<T, 0>(sums, warp_row, staging);
    }

    template <class T> DEVICE_INLINE T *output(int row, int at) const {
        const int stride = gemm.outputs + gemm.output_gap;
        return static_cast<T *>(gemm.output) + int64_t(rows.first + row) * stride + at;
    }

    /* Calls `use` with each pair of neighbouring sums that exists, and its place in the output. */
    template <class Use> DEVICE_INLINE void for_each_pair(Sums &sums, int warp_row, Use use) const {
        const uint32_t lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++) {
            int row = warp_row + i % 2 * 8 + lane / 4;
            int at = first_column + i / 2 * 8 + lane % 4 * 2;
            if (row < rows.count && at < gemm.outputs) {
                use(&sums[i / 2][i % 2 * 2], reinterpret_cast<float2 *>(output<float>(row, at)));
            }
        }
    }

    DEVICE_INLINE void store_floats(Sums &sums, int warp_row) const {
        if (gemm.epilogue == Epilogue::ADDED_TO_FLOATS) {
            for_each_pair(sums, warp_row, [](float *two, const float2 *place) {
                float2 earlier = *place;
                two[0] += earlier.x;
                two[1] += earlier.y;
            });
        }
        for_each_pair(sums, warp_row, [](const float *two, float2 *place) {
            *place = {two[0], two[1]};
        });
    }

    /* As if the sums had gone through memory, for the bits of the unfused kernels. */
    template <class T> DEVICE_INLINE void round_sums(Sums &sums) const {
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++) {
            float *two = &sums[i / 2][i % 2 * 2];
            float2 rounded = unpack_pair<T>(pack_pair<T>(two[0], two[1]));
            two[0] = rounded.x;
            two[1] = rounded.y;
        }
    }

    /* The branch also keeps ptxas from loading both halves at once, which spills. */
    DEVICE_INLINE void add_bias(Sums &sums) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (column(half) >= gemm.outputs) {
                break;
            }
            const int first = weight_row(half) + threadIdx.x % 4 * 2;
            const float *bias = gemm.bias + first;
            const int count = int(gemm.weights.rows) - first;
#pragma unroll
            for (int i = 0; i < HALF / 2; i++) {
                const int at = i / 4 * 8 + i % 2;
                sums[half * HALF / 8 + i / 4][i % 4] += at < count ? __ldg(bias + at) : 0;
            }
        }
    }

    /* Leaves combine(gate, up) in the first half. */
    template <class Combine> DEVICE_INLINE void apply_gate(Sums &sums, Combine combine) const {
#pragma unroll
        for (int i = 0; i < HALF / 2; i++) {
            sums[i / 4][i % 4] = combine(sums[i / 4][i % 4], sums[HALF / 8 + i / 4][i % 4]);
        }
    }

    /* Stores half WHICH. It passes through shared memory, so that the global stores coalesce. */
    template <class T, int WHICH>
    DEVICE_INLINE void store(const Sums &sums, int warp_row, char *staging) const {
        constexpr int CHUNKS = HALF / 8;
        const uint32_t lane = threadIdx.x % WARP;
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2 * CHUNKS; i++) {
            const float *two = &sums[WHICH * CHUNKS + i / 2][i % 2 * 2];
            char *to = staging + Staging::offset(i % 2 * 8 + lane / 4, i / 2) + lane % 4 * 4;
            *reinterpret_cast<uint32_t *>(to) = pack_pair<T>(two[0], two[1]);
        }
        __syncwarp();
        int at = column(WHICH) + lane % CHUNKS * VECTOR_VALUES;
#pragma unroll
        for (int first = 0; first < MMA_ROWS; first += WARP / CHUNKS) {
            int row = first + lane / CHUNKS;
            if (row < MMA_ROWS && warp_row + row < rows.count && at < gemm.outputs) {
                __stcs(reinterpret_cast<uint4 *>(output<T>(warp_row + row, at)),
                       *reinterpret_cast<const uint4 *>(staging +
                                                        Staging::offset(row, lane % CHUNKS)));
            }
        }
    }
};

} // namespace gpu

#endif
