/* Creates a Matrix and loads its weights. Several threads copy pieces of a checkpoint's tensor into
 * pinned double buffers, since one alone cannot fault pages in as fast as the bus takes them. A
 * piece of the matrix's type goes by DMA. Any other is converted by a kernel that reads the pinned
 * buffer itself, so the device needs no room for a second copy. */
#include <cuda_fp8.h>

#include <cfloat>

#include "../common/kernel.cuh"
#include "../matmul/gemm.h"
#include "../matmul/mxfp4_gemm.h"

extern "C" {
#include "llmbatch/base/random.h"
}

namespace gpu {

constexpr int THREADS = 256;
constexpr int MAX_LOADER_THREADS = 8;
constexpr int64_t PIECE_BYTES = 2 * MIB;

/* A thread fills one of its buffers while the other is read. */
struct Lane {
    char *buffers[2];
    cudaEvent_t emptied[2];
    int current;
    cudaError_t status;
};

struct Loader {
    ThreadPool *pool;
    Lane lanes[MAX_LOADER_THREADS];
};

struct Transfer {
    const Device *device;
    const WeightSlice *slice;
    const Matrix *matrix;
    int64_t first_row, piece_rows;
};

/* A block takes a row. `from.data`, if any, is pinned. */
template <class T>
static __global__ void fill_rows(WeightSlice from, Matrix to, int64_t first_row) {
    int64_t row = first_row + blockIdx.x;
    for (int64_t column = threadIdx.x; column < from.columns; column += THREADS) {
        int64_t at = blockIdx.x * from.row_stride + column;
        float value;
        if (!from.data) {
            value = random_weight(from.random_key, from.random_start + at);
        } else if (from.type == TYPE_FLOAT32) {
            value = static_cast<const float *>(from.data)[at];
        } else if (from.type == TYPE_FLOAT16) {
            value = __half2float(static_cast<const __half *>(from.data)[at]);
        } else {
            value = __bfloat162float(static_cast<const __nv_bfloat16 *>(from.data)[at]);
        }
        if (to.scales) {
            value /=
                to.scales[row / to.tile_rows * to.tiles_across + int(column) / to.tile_columns];
        }
        static_cast<T *>(to.data)[row * to.columns + column] = T(value);
    }
}

/* For any thread, so it leaves the device's failure alone. */
static cudaError_t enqueue_rows(const Device *device, WeightSlice from, Matrix to,
                                int64_t first_row) {
    if (to.mxfp4_expert_rows > 0) {
        return enqueue_mxfp4_rows(device, from, to, first_row);
    }
    NumberType type = to.scales ? TYPE_FLOAT8 : device->options.activation_type;
    if (from.data && from.type == type) {
        int64_t row_bytes = from.columns * number_type_size(type);
        int64_t stride = to.columns * number_type_size(type);
        return cudaMemcpy2DAsync(static_cast<char *>(to.data) + first_row * stride, stride,
                                 from.data, row_bytes, row_bytes, from.rows, cudaMemcpyHostToDevice,
                                 device->stream);
    }
    auto *kernel = type == TYPE_FLOAT8     ? fill_rows<__nv_fp8_e4m3>
                   : type == TYPE_BFLOAT16 ? fill_rows<__nv_bfloat16>
                                           : fill_rows<__half>;
    void *arguments[] = {&from, &to, &first_row};
    return cudaLaunchKernel(reinterpret_cast<const void *>(kernel), from.rows, THREADS, arguments,
                            0, device->stream);
}

/* Of `count` of a slice's values, or of their MXFP4 codes. */
static int64_t data_bytes(const Matrix &matrix, const WeightSlice &slice, int64_t count) {
    return matrix.mxfp4_expert_rows > 0 ? count / 2 : count * number_type_size(slice.type);
}

/* Copies rows of a slice into `buffer`, without gaps. Any exponents follow them. */
static WeightSlice gather_piece(const Transfer &transfer, int64_t first_row, char *buffer) {
    const WeightSlice &slice = *transfer.slice;
    WeightSlice piece = slice;
    piece.data = buffer;
    piece.rows = MIN(transfer.piece_rows, slice.rows - first_row);
    piece.row_stride = slice.columns;
    auto gather = [&](const void *from, int64_t row_bytes, int64_t stride) {
        for (int64_t row = first_row; row < first_row + piece.rows; row++, buffer += row_bytes) {
            memcpy(buffer, static_cast<const char *>(from) + row * stride, row_bytes);
        }
    };
    gather(slice.data, data_bytes(*transfer.matrix, slice, slice.columns),
           data_bytes(*transfer.matrix, slice, slice.row_stride));
    if (slice.exponents) {
        piece.exponents = reinterpret_cast<const uint8_t *>(buffer);
        gather(slice.exponents, slice.columns / MXFP4_BLOCK, slice.row_stride / MXFP4_BLOCK);
    }
    return piece;
}

static void transfer_piece(void *context, int64_t task, int thread) {
    const Transfer &transfer = *static_cast<const Transfer *>(context);
    const Device *device = transfer.device;
    Lane &lane = device->loader->lanes[thread];
    auto succeeds = [&](cudaError_t status) {
        lane.status = status;
        return status == cudaSuccess;
    };
    lane.current ^= 1;
    if (!succeeds(lane.status) || !succeeds(cudaSetDevice(device->options.ordinal)) ||
        !succeeds(cudaEventSynchronize(lane.emptied[lane.current]))) {
        return;
    }

    int64_t first_row = task * transfer.piece_rows;
    WeightSlice piece = gather_piece(transfer, first_row, lane.buffers[lane.current]);
    if (succeeds(enqueue_rows(device, piece, *transfer.matrix, transfer.first_row + first_row))) {
        succeeds(cudaEventRecord(lane.emptied[lane.current], device->stream));
    }
}

static Loader *loader_create(Device *device) {
    auto *loader = new Loader();
    int threads = MIN(MAX(device->options.threads, 1), MAX_LOADER_THREADS);
    loader->pool = thread_pool_create(threads);
    auto *pinned = static_cast<char *>(allocate_pinned(device, 2 * threads * PIECE_BYTES));
    for (int i = 0; i < 2 * threads && pinned; i++) {
        loader->lanes[i / 2].buffers[i % 2] = pinned + i * PIECE_BYTES;
        loader->lanes[i / 2].emptied[i % 2] = create_event(device);
    }
    return loader;
}

void loader_free(Loader *loader) {
    if (loader) {
        thread_pool_free(loader->pool);
        delete loader;
    }
}

/* Hopper's GEMM divides each block's scale by the next, so none may be 0 or vanish beside another.
 * Raising those changes a weight by under 2^-40 of the greatest that the matrix could hold. */
static std::vector<float> within_range(const float *scales, int64_t count) {
    float least = FLT_MIN;
    for (int64_t i = 0; i < count; i++) {
        least = std::isfinite(scales[i]) ? fmaxf(least, fabsf(scales[i]) * 0x1p-40F) : least;
    }
    std::vector<float> raised(scales, scales + count);
    for (float &scale : raised) {
        scale = fabsf(scale) < least ? least : scale;
    }
    return raised;
}

/* The scales follow the bytes in one allocation. */
static void allocate_fp8(Device *device, Matrix *matrix, const Fp8Scales &scales) {
    REQUIRE(matrix->rows % VECTOR_VALUES == 0 && matrix->columns % FP8_VECTOR_VALUES == 0);
    matrix->tile_rows = int32_t(scales.tile_rows);
    matrix->tile_columns = int32_t(scales.tile_columns);
    matrix->tiles_across = int32_t(divide_up(matrix->columns, scales.tile_columns));
    matrix->input_scale = scales.input_scale;
    std::vector<float> values = within_range(
        scales.scales, divide_up(matrix->rows, scales.tile_rows) * matrix->tiles_across);
    int64_t weight_bytes = matrix->rows * matrix->columns;
    int64_t scale_bytes = values.size() * sizeof(float);
    matrix->data = allocate(device, weight_bytes + scale_bytes);
    if (matrix->data) {
        void *on_device = static_cast<char *>(matrix->data) + weight_bytes;
        upload(device, on_device, values.data(), scale_bytes);
        matrix->scales = static_cast<float *>(on_device);
    }
}

Matrix *matrix_create(Device *device, const MatrixSpec *spec) {
    REQUIRE(device->steps && spec->columns % VECTOR_VALUES == 0);
    auto *matrix = new Matrix{nullptr, spec->rows, spec->columns, spec->use};
    if (spec->is_mxfp4) {
        matrix->mxfp4_expert_rows = int32_t(spec->rows / spec->experts);
        matrix->data = allocate(device, mxfp4_bytes(spec->rows * spec->columns));
    } else if (spec->type == TYPE_FLOAT8) {
        REQUIRE(spec->use != USE_EMBEDDING && spec->use != USE_HEAD && spec->use != USE_ROUTER);
        matrix->input_rounding = spec->input_rounding;
        allocate_fp8(device, matrix, spec->scales);
        register_widening(device, matrix);
    } else {
        register_gemm(device, matrix);
        matrix->data = allocate(device, round_up(spec->rows, VECTOR_VALUES) * spec->columns *
                                            ACTIVATION_BYTES);
    }
    device->matrices.push_back(matrix);
    return matrix;
}

void matrix_write(Device *device, Matrix *matrix, int64_t first_row, const WeightSlice *slice) {
    REQUIRE(first_row + slice->rows <= matrix->rows && slice->columns <= matrix->columns);
    if (slice->data && !device->loader) {
        device->loader = loader_create(device);
    }
    if (device->failed || slice->rows == 0 || slice->columns == 0) {
        return;
    }
    if (!slice->data) {
        check(device, enqueue_rows(device, *slice, *matrix, first_row), "make weights");
        return;
    }
    int64_t piece_rows = PIECE_BYTES / data_bytes(*matrix, *slice, slice->columns);
    if (slice->exponents) { /* an expert is so small that whole pieces would leave threads idle */
        piece_rows = MIN(PIECE_BYTES / mxfp4_bytes(slice->columns),
                         divide_up(slice->rows, thread_pool_size(device->loader->pool)));
    }
    REQUIRE(piece_rows > 0);
    Transfer transfer = {device, slice, matrix, first_row, piece_rows};
    thread_pool_run(device->loader->pool, divide_up(slice->rows, piece_rows), transfer_piece,
                    &transfer);
    for (const Lane &lane : device->loader->lanes) {
        check(device, lane.status, "copy weights");
    }
}

} // namespace gpu
