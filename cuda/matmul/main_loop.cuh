/* The main loop of a TiledGemm on any card, with cp.async and mma.sync.
 *
 * A ring of stages in shared memory is kept full, and each warp reads the fragments of the next
 * slice, 16 deep, while it multiplies those of this one. FP8 weights stay bytes until they are in
 * a warp's registers. Whatever the TileShape, an output meets the same MMAs in the same order. */
#ifndef LLMBATCH_CUDA_MATMUL_MAIN_LOOP_CUH
#define LLMBATCH_CUDA_MATMUL_MAIN_LOOP_CUH

#include "../common/mma.cuh"
#include "gemm_tile.cuh"
#include "widen.cuh"

namespace gpu {

constexpr int SLICE_COLUMNS = 16;
constexpr int MOST_SHARED_BYTES = 99 * KIB; /* of a block on sm_86, sm_89 and sm_120 */

enum class Scales {
    NONE,       /* 16-bit weights */
    BY_RUNS,    /* each run of FP8_ALIGNMENT columns has one, which comes with its stage */
    BY_WEIGHTS, /* any other grid: each weight looks up its own */
};

/* A block's tile is ROWS of the input by WIDTH rows of the weights, and a stage is DEPTH deep. */
template <int ROWS_, int WIDTH_, int WARPS_DOWN, int WARPS_ACROSS_, int DEPTH_, int STAGES_>
struct TileShape {
    static constexpr int ROWS = ROWS_, WIDTH = WIDTH_, DEPTH = DEPTH_, STAGES = STAGES_;
    static constexpr int WARPS_ACROSS = WARPS_ACROSS_;
    static constexpr int THREADS = WARPS_DOWN * WARPS_ACROSS * WARP;
    static constexpr int WARP_ROWS = ROWS / WARPS_DOWN, WARP_WIDTH = WIDTH / WARPS_ACROSS;
};

/* Rows of FP8 are padded by a chunk, so that a warp's reads of eight meet no bank conflict. */
template <class Shape, Scales SCALES> struct Stage {
    static constexpr bool IS_FP8 = SCALES != Scales::NONE;
    static constexpr int RUNS = Shape::DEPTH / FP8_ALIGNMENT;
    using Rows = SharedRows<Shape::DEPTH>;
    static constexpr int WEIGHT_ROW_BYTES = IS_FP8 ? Shape::DEPTH + CHUNK_BYTES : Rows::ROW_BYTES;

    /* Offsets. The input comes first, and the scales are [RUNS, WIDTH]. */
    static constexpr int WEIGHTS = Shape::ROWS * Rows::ROW_BYTES;
    static constexpr int RUN_SCALES = WEIGHTS + Shape::WIDTH * WEIGHT_ROW_BYTES;
    static constexpr int BYTES =
        RUN_SCALES + (SCALES == Scales::BY_RUNS ? RUNS * Shape::WIDTH * sizeof(float) : 0);
    static constexpr int RING_BYTES = Shape::STAGES * BYTES;

    static_assert(BYTES % 128 == 0 && RING_BYTES <= MOST_SHARED_BYTES);
};

/* A thread's share of the copies that fill the stages. Outside a matrix, they bring zeros. */
template <class Shape, Scales SCALES> class StageLoader {
    using Layout = Stage<Shape, SCALES>;
    using Tile = GemmTile<Shape::WIDTH>;
    static constexpr int WEIGHT_BYTES = Layout::IS_FP8 ? 1 : ACTIVATION_BYTES;

    /* The same chunk of every STRIDE-th of ROWS neighbouring rows of a matrix. */
    template <int ROWS, int VALUE_BYTES> struct Chunks {
        static constexpr int ACROSS = Shape::DEPTH * VALUE_BYTES / CHUNK_BYTES;
        static constexpr int STRIDE = Shape::THREADS / ACROSS;
        static_assert(ROWS % STRIDE == 0);

        const char *from;
        int rows_left;

        DEVICE_INLINE Chunks(const void *matrix, int64_t columns, int first_row, int row_count)
            : from(static_cast<const char *>(matrix) + (first_row + row()) * columns * VALUE_BYTES +
                   chunk() * CHUNK_BYTES),
              rows_left(row_count - row()) {
        }

        static DEVICE_INLINE int row() {
            return threadIdx.x / ACROSS;
        }
        static DEVICE_INLINE int chunk() {
            return threadIdx.x % ACROSS;
        }

        DEVICE_INLINE void copy(uint32_t to, int column, int columns) const {
            const bool exists = column + chunk() * (CHUNK_BYTES / VALUE_BYTES) < columns;
#pragma unroll
            for (int down = 0; down < ROWS; down += STRIDE) {
                const uint32_t offset =
                    VALUE_BYTES == 1
                        ? (row() + down) * Layout::WEIGHT_ROW_BYTES + chunk() * CHUNK_BYTES
                        : Layout::Rows::offset(row() + down % 8, chunk()) +
                              down / 8 * 8 * Layout::Rows::ROW_BYTES;
                asm volatile(
                    "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to + offset),
                    "l"(from + uint32_t(down * columns + column) * VALUE_BYTES),
                    "r"(exists && down < rows_left ? CHUNK_BYTES : 0)
                    : "memory");
            }
        }
    };
    using WeightChunks = Chunks<Tile::HALF, WEIGHT_BYTES>;

    const Matrix &matrix;
    const Chunks<Shape::ROWS, ACTIVATION_BYTES> input;
    const WeightChunks halves[2];
    const float *row_scales = nullptr; /* of one row of the tile */
    uint32_t tiles_per_run = 0;        /* in units of 2^-31 */
    int column = 0;

    static DEVICE_INLINE WeightChunks half_of(const Tile &tile, int half) {
        const Matrix &matrix = tile.gemm.weights;
        const int first = tile.weight_row(half);
        return {matrix.data, matrix.columns, first,
                int(round_up(matrix.rows, VECTOR_VALUES)) - first};
    }

    DEVICE_INLINE void copy_scales(uint32_t to) const {
        constexpr int COUNT = Layout::RUNS * Shape::WIDTH;
        static_assert(Shape::THREADS % Shape::WIDTH == 0 && COUNT % Shape::THREADS == 0);
#pragma unroll
        for (int first = 0; first < COUNT; first += Shape::THREADS) {
            const uint32_t at = first + threadIdx.x;
            const uint32_t run = uint32_t(column) / FP8_ALIGNMENT + at / Shape::WIDTH;
            const int across = min(int(__umulhi(2 * run, tiles_per_run)), matrix.tiles_across - 1);
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to + at * 4),
                         "l"(row_scales + across)
                         : "memory");
        }
    }

  public:
    DEVICE_INLINE explicit StageLoader(const Tile &tile)
        : matrix(tile.gemm.weights),
          input(tile.gemm.input, matrix.columns, tile.rows.first, tile.rows.count),
          halves{half_of(tile, 0), half_of(tile, 1)} {
        if constexpr (SCALES == Scales::BY_RUNS) {
            const int at = threadIdx.x % Shape::WIDTH;
            row_scales = scales_of_row(matrix, tile.weight_row(at / Tile::HALF) + at % Tile::HALF);
            /* Rounded up, which divides exactly while a row has under 2^15 runs. */
            tiles_per_run = 0x7fffffffU / max(matrix.tile_columns / FP8_ALIGNMENT, 1) + 1;
        }
    }

    /* Starts on the next DEPTH columns, as one group of copies. */
    DEVICE_INLINE void fill(uint32_t stage) {
        const int columns = int(matrix.columns);
        input.copy(stage, column, columns);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            halves[half].copy(stage + Layout::WEIGHTS +
                                  half * Tile::HALF * Layout::WEIGHT_ROW_BYTES,
                              column, columns);
        }
        if constexpr (SCALES == Scales::BY_RUNS) {
            copy_scales(stage + Layout::RUN_SCALES);
        }
        commit_copies();
        column += Shape::DEPTH;
    }
};

/* One warp's part of a block's tile, which is a narrower GemmTile in its own right. */
template <class T, class Shape, Scales SCALES> struct WarpProduct {
    using Layout = Stage<Shape, SCALES>;
    using Rows = typename Layout::Rows;
    using Tile = GemmTile<Shape::WARP_WIDTH>;
    static constexpr int ROW_TILES = Shape::WARP_ROWS / MMA_ROWS;
    static constexpr int CHUNKS = Shape::WARP_WIDTH / 8;
    static constexpr int RUN_SLICES = FP8_ALIGNMENT / SLICE_COLUMNS;

    /* A lane's fragments of one slice. With FP8, a word of the weights is still two bytes. */
    struct Slice {
        uint32_t input[ROW_TILES][4];
        uint32_t weights[CHUNKS][2];
    };

    const Tile tile;
    const int first_row;     /* within the block's tile */
    int first_weight_row[2]; /* of each half, within the stage */
    const uint32_t lane = threadIdx.x % WARP;
    Slice slices[2];
    float scales[2][CHUNKS]; /* of this run and the next */
    typename Tile::Sums sums[ROW_TILES] = {};

    DEVICE_INLINE WarpProduct(const TiledGemm &gemm, TilePlace place, int warp)
        : tile(gemm, {place.down, place.across * Shape::WARPS_ACROSS + warp % Shape::WARPS_ACROSS}),
          first_row(warp / Shape::WARPS_ACROSS * Shape::WARP_ROWS) {
        first_weight_row[0] =
            warp % Shape::WARPS_ACROSS * (tile.is_gated() ? Tile::HALF : Shape::WARP_WIDTH);
        first_weight_row[1] =
            first_weight_row[0] + (tile.is_gated() ? Shape::WIDTH / 2 : Tile::HALF);
    }

    DEVICE_INLINE void read(const char *stage, int slice) {
        Slice &to = slices[slice % 2];
        const uint32_t input = Rows::offset(first_row + lane % 16, lane / 16);
#pragma unroll
        for (int down = 0; down < ROW_TILES; down++) {
            load_fragments(to.input[down], shared_address(stage) + Rows::moved(input, down, slice));
        }
        if constexpr (Layout::IS_FP8) {
            read_bytes(stage, slice);
        } else {
            /* One ldmatrix takes a chunk of each half. */
            const int row = (lane < 16 ? first_weight_row[0] : first_weight_row[1]) + lane % 8;
            const uint32_t weights = Rows::moved(Rows::offset(row, lane / 8 % 2), 0, slice);
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS / 2; chunk++) {
                uint32_t words[4];
                load_fragments(words, shared_address(stage) + Layout::WEIGHTS + weights +
                                          chunk * 8 * Rows::ROW_BYTES);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    to.weights[chunk + i / 2 * CHUNKS / 2][i % 2] = words[i];
                }
            }
        }
    }

    /* Of a chunk's row lane / 4, a lane has two neighbouring columns, and the two 8 further on. */
    DEVICE_INLINE void read_bytes(const char *stage, int slice) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const int row =
                first_weight_row[chunk / (CHUNKS / 2)] + lane / 4 + chunk % (CHUNKS / 2) * 8;
            const auto *pairs = reinterpret_cast<const uint16_t *>(
                stage + Layout::WEIGHTS + row * Layout::WEIGHT_ROW_BYTES + slice * SLICE_COLUMNS);
            slices[slice % 2].weights[chunk][0] = pairs[lane % 4];
            slices[slice % 2].weights[chunk][1] = pairs[lane % 4 + 4];
            if (SCALES == Scales::BY_RUNS && slice % RUN_SLICES == 0) {
                const int run = slice / RUN_SLICES;
                scales[run % 2][chunk] = reinterpret_cast<const float *>(
                    stage + Layout::RUN_SCALES)[run * Shape::WIDTH + row];
            }
        }
    }

    DEVICE_INLINE uint32_t weight_pair(int first_column, int slice, int chunk, int which) const {
        const uint32_t word = slices[slice % 2].weights[chunk][which];
        if constexpr (SCALES == Scales::BY_RUNS) {
            const float scale = scales[slice / RUN_SLICES % 2][chunk];
            return widen_pair<T>(word, scale, scale);
        } else if constexpr (SCALES == Scales::BY_WEIGHTS) {
            const Matrix &matrix = tile.gemm.weights;
            const float *row = scales_of_row(matrix, tile.weight_row(chunk / (CHUNKS / 2)) +
                                                         chunk % (CHUNKS / 2) * 8 + lane / 4);
            const int column = first_column + slice * SLICE_COLUMNS + which * 8 + lane % 4 * 2;
            return widen_pair<T>(word, scale_at(matrix, row, column),
                                 scale_at(matrix, row, column + 1));
        } else {
            return word;
        }
    }

    /* `first_column` is the stage's. */
    DEVICE_INLINE void multiply(int first_column, int slice) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const uint32_t near = weight_pair(first_column, slice, chunk, 0);
            const uint32_t far = weight_pair(first_column, slice, chunk, 1);
#pragma unroll
            for (int down = 0; down < ROW_TILES; down++) {
                mma<T>(sums[down][chunk], slices[slice % 2].input[down], near, far);
            }
        }
    }

    /* The whole block calls it. Afterwards `ring` is free. */
    DEVICE_INLINE void run_main_loop(StageLoader<Shape, SCALES> loader, char *ring) {
        constexpr int SLICES = Shape::DEPTH / SLICE_COLUMNS;
        static_assert(SLICES % (2 * RUN_SLICES) == 0, "a stage starts at slices[0] and scales[0]");
#pragma unroll 1
        for (int stage = 0; stage < Shape::STAGES; stage++) {
            loader.fill(shared_address(ring) + stage * Layout::BYTES);
        }
        await_copies<Shape::STAGES - 1>();
        __syncthreads();
        read(ring, 0);
        int stage = 0;
#pragma unroll 1
        for (int column = 0; column < int(tile.gemm.weights.columns); column += Shape::DEPTH) {
#pragma unroll
            for (int slice = 0; slice < SLICES - 1; slice++) {
                read(ring + stage, slice + 1);
                multiply(column, slice);
            }
            /* Past this barrier, the next stage has come, and every warp has read all of this. */
            await_copies<Shape::STAGES - 2>();
            __syncthreads();
            const int emptied = stage;
            stage = stage + Layout::BYTES == Layout::RING_BYTES ? 0 : stage + Layout::BYTES;
            read(ring + stage, 0);
            loader.fill(shared_address(ring) + emptied);
            multiply(column, SLICES - 1);
        }
        await_copies<0>();
        __syncthreads();
    }
};

template <class T, class Shape, Scales SCALES>
__global__ void __launch_bounds__(Shape::THREADS)
    gemm_tile(const __grid_constant__ TiledGemm gemm, Gate gate) {
    using Product = WarpProduct<T, Shape, SCALES>;
    extern __shared__ __align__(128) char shared[];
    const int down = row_tile_count(gemm);
    const int across = GemmTile<Shape::WIDTH>::tiles_across(gemm);
    if (int(blockIdx.x) >= down * across) {
        return;
    }
    const TilePlace place = rasterize(blockIdx.x, down, across, BAND);
    const int warp = threadIdx.x / WARP;
    Product product(gemm, place, warp);
    product.run_main_loop(StageLoader<Shape, SCALES>({gemm, place}), shared);
#pragma unroll
    for (int i = 0; i < Product::ROW_TILES; i++) {
        product.tile.template run_epilogue<T>(product.sums[i], gate,
                                              product.first_row + i * MMA_ROWS,
                                              shared + warp * Product::Tile::STAGING_BYTES);
    }
}

} // namespace gpu

#endif
