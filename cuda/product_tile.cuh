/* One block's piece of a TiledProduct: where it lies, and what becomes of its sums. */
#ifndef LLMBATCH_CUDA_PRODUCT_TILE_CUH
#define LLMBATCH_CUDA_PRODUCT_TILE_CUH

#include "shared_rows.cuh"
#include "tiled_product.h"

namespace gpu {

/* Tiles of rows that cross all of the weights together; their inputs stay in L2 meanwhile. */
constexpr int BAND = 16;

struct TilePlace {
    int down, across;
};

/* Of the tile that is taken `index`-th. */
DEVICE_INLINE TilePlace banded_place(int index, int tiles_down, int tiles_across, int band) {
    int first = index / (band * tiles_across) * band;
    int height = min(band, tiles_down - first);
    int within = index - first * tiles_across;
    return {first + within % height, within / height};
}

DEVICE_INLINE int row_tile_count(const TiledProduct &product) {
    return product.groups.tiles ? *product.groups.tile_count
                                : int(divide_up(product.rows, TILE_ROWS));
}

/* TILE_ROWS rows of the input against WIDTH of the weights. These come in two halves: the gate and
 * the up of the same outputs, or else neighbours. */
template <int WIDTH> struct ProductTile {
    static constexpr int HALF = WIDTH / 2;
    using Staging = SharedRows<MAX(HALF, 64)>;
    static constexpr int STAGING_BYTES = MMA_ROWS * Staging::ROW_BYTES;
    /* A warp's 16 rows, in chunks of 8 columns. */
    using Sums = float[WIDTH / 8][4];

    const TiledProduct &product;
    RowTile rows;
    int first_column;

    static __host__ __device__ int tiles_across(const TiledProduct &product) {
        return int(divide_up(product.outputs, product.ending == Ending::GATED ? HALF : WIDTH));
    }

    DEVICE_INLINE ProductTile(const TiledProduct &product, TilePlace place)
        : product(product),
          rows(product.groups.tiles
                   ? product.groups.tiles[place.down]
                   : RowTile{place.down * TILE_ROWS,
                             min(TILE_ROWS, product.rows - place.down * TILE_ROWS), 0}),
          first_column(place.across * (is_gated() ? HALF : WIDTH)) {
    }

    DEVICE_INLINE bool is_gated() const {
        return product.ending == Ending::GATED;
    }

    /* These two give a half's first. Either may lie past the end. */
    DEVICE_INLINE int column(int half) const {
        return first_column + (is_gated() ? 0 : half * HALF);
    }
    DEVICE_INLINE int weight_row(int half) const {
        return rows.first_weight_row + first_column + half * (is_gated() ? product.outputs : HALF);
    }

    /* `staging` is the warp's own STAGING_BYTES of shared memory. */
    template <class T>
    DEVICE_INLINE void finish(Sums &sums, Gate gate, int warp_row, char *staging) const {
        if (product.ending == Ending::FLOATS) {
            store_floats(sums, warp_row);
            return;
        }
        if (is_gated()) {
            apply_gate<T>(sums, gate);
        } else {
            store<T, 1>(sums, warp_row, staging);
        }
        store<T, 0>(sums, warp_row, staging);
    }

  private:
    template <class T> DEVICE_INLINE T *output(int row, int at) const {
        return static_cast<T *>(product.output) + int64_t(rows.first + row) * product.outputs + at;
    }

    DEVICE_INLINE void store_floats(const Sums &sums, int warp_row) const {
        const uint32_t lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++) {
            int row = warp_row + i % 2 * 8 + lane / 4;
            int at = first_column + i / 2 * 8 + lane % 4 * 2;
            if (row < rows.count && at < product.outputs) {
                *reinterpret_cast<float2 *>(output<float>(row, at)) = {sums[i / 2][i % 2 * 2],
                                                                       sums[i / 2][i % 2 * 2 + 1]};
            }
        }
    }

    /* Into the first half. */
    template <class T> DEVICE_INLINE void apply_gate(Sums &sums, Gate gate) const {
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++) {
            float *two = &sums[i / 2][i % 2 * 2];
            float2 rounded = unpack_pair<T>(pack_pair<T>(two[0], two[1]));
            two[0] = rounded.x;
            two[1] = rounded.y;
        }
        if (product.bias) {
#pragma unroll
            for (int i = 0; i < WIDTH / 2; i++) {
                int at = min(first_column + i / 4 * 8 % HALF, product.outputs - 8) +
                         threadIdx.x % 4 * 2 + i % 2;
                sums[i / 4][i % 4] += __ldg(product.bias + i / (HALF / 2) * product.outputs + at);
            }
        }
#pragma unroll
        for (int i = 0; i < HALF / 2; i++) {
            sums[i / 4][i % 4] = sums[HALF / 8 + i / 4][i % 4] * gate(sums[i / 4][i % 4]);
        }
    }

    /* Through shared memory, so that the stores are whole rows. */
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
            if (warp_row + row < rows.count && at < product.outputs) {
                __stcs(reinterpret_cast<uint4 *>(output<T>(warp_row + row, at)),
                       *reinterpret_cast<const uint4 *>(staging +
                                                        Staging::offset(row, lane % CHUNKS)));
            }
        }
    }
};

} // namespace gpu

#endif
