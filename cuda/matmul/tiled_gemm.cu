/* A TiledGemm on any card, with mma.sync.
 *
 * A block takes a tile of 128 x 128, and each of its four warps 32 of the rows. The main loop goes
 * 64 deep a step, with cp.async filling one stage of shared memory while the other is multiplied.
 * FP8 is weight-only here (W8A16): the weights are dequantised in registers on their way into
 * shared memory, so memory is read at a byte a weight, and the input stays as it is. */
#include "../common/mma.cuh"
#include "gemm_tile.cuh"

namespace gpu {
namespace {

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr int WARP_ROWS = TILE_ROWS / WARPS;
constexpr int DEPTH = 64; /* of one step */

using Tile = GemmTile<TILE_ROWS>;
using Operand = SharedRows<DEPTH>;
constexpr int OPERAND_BYTES = TILE_ROWS * Operand::ROW_BYTES;
constexpr int STAGE_BYTES = 2 * OPERAND_BYTES; /* the input, then the weights */

/* A thread brings the same chunk of THREAD_ROWS rows of each operand. */
constexpr int ROW_STRIDE = THREADS / Operand::CHUNKS;
constexpr int THREAD_ROWS = TILE_ROWS / ROW_STRIDE;

DEVICE_INLINE int own_row(int i) {
    return threadIdx.x / Operand::CHUNKS + i * ROW_STRIDE;
}

DEVICE_INLINE uint32_t own_offset(int i) {
    return Operand::offset(own_row(0), threadIdx.x % Operand::CHUNKS) +
           i * ROW_STRIDE * Operand::ROW_BYTES;
}

DEVICE_INLINE int own_column(int step) {
    return step * DEPTH + threadIdx.x % Operand::CHUNKS * VECTOR_VALUES;
}

/* Rows past the end repeat the last, and their sums are not stored. */
DEVICE_INLINE int own_weight_row(const Tile &tile, int i) {
    int last = int(round_up(tile.gemm.weights.rows, VECTOR_VALUES)) - 1;
    return min(tile.weight_row(i / (THREAD_ROWS / 2)) + own_row(i % (THREAD_ROWS / 2)), last);
}

/* row_of(i) is where the thread's i-th row lies in `from`. Zeros come past its width. */
template <class T, class RowOf>
DEVICE_INLINE void fetch(char *to, const void *from, int64_t width, int step, RowOf row_of) {
    bool exists = own_column(step) < width;
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) {
        copy_chunk_async(shared_address(to) + own_offset(i),
                         static_cast<const T *>(from) + row_of(i) * width +
                             (exists ? own_column(step) : 0),
                         exists);
    }
    commit_copies();
}

/* From two E4M3 bytes, each at the top of 16 bits, their values over 256. Ampere has no instruction
 * for it. Moved down a bit, an E4M3 magnitude is a float16 whose exponent's bias is 8 too large.
 * Only NaN's magnitude, 0x7f, carries when 1 is added; the carry makes it a float16 NaN. */
DEVICE_INLINE float2 dequantize_pair(uint32_t bytes) {
    uint32_t magnitudes = bytes & 0x7f007f00U;
    uint32_t is_nan = (magnitudes + 0x01000100U) & 0x80008000U;
    return unpack_pair<__half>((bytes & 0x80008000U) | (magnitudes | is_nan) >> 1);
}

/* A thread's FP8 weights of one step, held in registers while the step before is multiplied. */
struct Dequantizer {
    uint2 bytes[THREAD_ROWS];
    float scales[THREAD_ROWS];
    int first_scales[THREAD_ROWS];

    DEVICE_INLINE explicit Dequantizer(const Tile &tile) {
        const Matrix &weights = tile.gemm.weights;
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) {
            first_scales[i] = own_weight_row(tile, i) / weights.tile_rows * weights.tiles_across;
        }
    }

    DEVICE_INLINE void load(const Tile &tile, int step) {
        const Matrix &weights = tile.gemm.weights;
        int column = own_column(step);
        int across = min(column / weights.tile_columns, weights.tiles_across - 1);
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) {
            const char *row =
                static_cast<const char *>(weights.data) + own_weight_row(tile, i) * weights.columns;
            bytes[i] = column < weights.columns
                           ? __ldg(reinterpret_cast<const uint2 *>(row + column))
                           : uint2{};
            scales[i] = __ldg(weights.scales + first_scales[i] + across);
        }
    }

    template <class T> DEVICE_INLINE void store(const Tile &tile, int step, char *to) const {
        const Matrix &weights = tile.gemm.weights;
        if (weights.tile_columns % VECTOR_VALUES == 0) {
            store_scaled<T>(to, [&](int i, int) { return scales[i]; });
        } else {
            store_scaled<T>(to, [&](int i, int j) {
                int across =
                    min((own_column(step) + j) / weights.tile_columns, weights.tiles_across - 1);
                return __ldg(weights.scales + first_scales[i] + across);
            });
        }
    }

    template <class T, class ScaleOf>
    DEVICE_INLINE void store_scaled(char *to, ScaleOf scale_of) const {
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) {
            Vector values;
#pragma unroll
            for (int j = 0; j < VECTOR_VALUES; j += 2) {
                uint32_t word = j < 4 ? bytes[i].x : bytes[i].y;
                /* Bytes j and j + 1, each doubled to fill 16 bits. */
                float2 pair = dequantize_pair(__byte_perm(word, 0, j % 4 ? 0x3322 : 0x1100));
                values[j] = pair.x * (256 * scale_of(i, j));
                values[j + 1] = pair.y * (256 * scale_of(i, j + 1));
            }
            values.store(reinterpret_cast<T *>(to + own_offset(i)));
        }
    }
};

/* The main loop. Each step loads the next one's operands, so step -1 is the prologue. */
template <class T, bool DEQUANTIZES>
DEVICE_INLINE void main_loop(const Tile &tile, char *shared,
                             Tile::Sums (&sums)[WARP_ROWS / MMA_ROWS]) {
    const TiledGemm &gemm = tile.gemm;
    const int64_t width = gemm.weights.columns;
    const int steps = int(divide_up(width, DEPTH));
    /* For 16-bit weights this is an unused reference. */
    [[maybe_unused]] std::conditional_t<DEQUANTIZES, Dequantizer, const Tile &> dequantizer(tile);
    for (int step = -1; step < steps; step++) {
        char *next = shared + (step + 1) % 2 * STAGE_BYTES;
        bool has_next = step + 1 < steps;
        if (has_next) {
            fetch<T>(next, gemm.input, width, step + 1,
                     [&](int i) { return tile.rows.first + min(own_row(i), tile.rows.count - 1); });
            if constexpr (DEQUANTIZES) {
                dequantizer.load(tile, step + 1);
            } else {
                fetch<T>(next + OPERAND_BYTES, gemm.weights.data, width, step + 1,
                         [&](int i) { return own_weight_row(tile, i); });
            }
        }
        int warp_row = threadIdx.x / WARP * WARP_ROWS;
        if (step >= 0 && warp_row < tile.rows.count) {
            uint32_t stage = shared_address(shared) + step % 2 * STAGE_BYTES;
            warp_gemm<T, DEPTH>(sums, stage + warp_row * Operand::ROW_BYTES, stage + OPERAND_BYTES);
        }
        if constexpr (DEQUANTIZES) {
            if (has_next) {
                dequantizer.template store<T>(tile, step + 1, next + OPERAND_BYTES);
            }
        }
        await_copies<0>();
        __syncthreads();
    }
}

template <class T, bool DEQUANTIZES>
__global__ void __launch_bounds__(THREADS)
    gemm_tile(const __grid_constant__ TiledGemm gemm, Gate gate) {
    extern __shared__ __align__(128) char shared[];
    const int down = row_tile_count(gemm);
    const int across = Tile::tiles_across(gemm);
    if (int(blockIdx.x) >= down * across) {
        return;
    }
    const Tile tile(gemm, rasterize(blockIdx.x, down, across, BAND));
    Tile::Sums sums[WARP_ROWS / MMA_ROWS] = {};
    main_loop<T, DEQUANTIZES>(tile, shared, sums);
    const int warp = threadIdx.x / WARP;
#pragma unroll
    for (int i = 0; i < WARP_ROWS / MMA_ROWS; i++) {
        tile.run_epilogue<T>(sums[i], gate, warp * WARP_ROWS + i * MMA_ROWS,
                             shared + warp * Tile::STAGING_BYTES);
    }
}

} // namespace

/* Of FP8 weights, Hopper's kernels take those whose scales change only between WGMMAs. */
static bool sm90_takes(const Matrix &weights) {
    constexpr int WGMMA_COLUMNS = 32;
    constexpr int PANEL_COLUMNS = 128;
    return !weights.scales || is_scaled_by_rows(weights) ||
           (weights.tile_rows % FP8_ALIGNMENT == 0 && weights.tile_columns % WGMMA_COLUMNS == 0 &&
            PANEL_COLUMNS % weights.tile_columns == 0);
}

void tiled_gemm(Device *device, const TiledGemm &gemm) {
#if HOPPER_KERNELS
    if (device->is_hopper && sm90_takes(gemm.weights)) {
        tiled_gemm_sm90(device, gemm);
        return;
    }
#endif
    int64_t tiles =
        most_row_tiles(gemm.rows, gemm.groups.count, gemm.tile_rows) * Tile::tiles_across(gemm);
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch(device, gemm.weights.scales ? gemm_tile<T, true> : gemm_tile<T, false>,
               {tiles, THREADS, 2 * STAGE_BYTES}, gemm, Gate(gemm.gate));
    });
}

bool has_skinny_gemm(const Device *device, const Matrix &weights) {
    constexpr int PANEL_BYTES = Operand::ROW_BYTES;
    return device->is_hopper && sm90_takes(weights) && row_bytes(weights) % PANEL_BYTES == 0;
}

} // namespace gpu
