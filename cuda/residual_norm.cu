/* The two operations that end in an RMS norm of the residual. One kernel adds and norms, so the
 * residual crosses the memory bus once. */
#include "communicator.h"
#include "kernel.cuh"
#include "overlap.h"
#include "product.h"

namespace gpu {

constexpr int THREADS = 256;
using Quad = Floats<4>;

/* A block takes a token. Without an addend or a bias, the residual is only read. */
template <class T>
static __global__ void __launch_bounds__(THREADS)
    add_and_norm(ResidualNorm stream, int width, const T *addend, const float *bias,
                 bool replaces) {
    constexpr int BATCH = 4; /* loads that a thread has in flight */
    int64_t start = int64_t(blockIdx.x) * width;
    float *residual = stream.residual + start;
    float squares = 0;
    for (int first = threadIdx.x * 4; first < width; first += BATCH * THREADS * 4) {
        Quad sums[BATCH] = {};
        auto for_batch = [&](auto use) {
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (first + i * THREADS * 4 < width) {
                    use(sums[i], first + i * THREADS * 4);
                }
            }
        };
        if (!replaces) {
            for_batch([&](Quad &sum, int at) { sum = Quad::load(residual + at); });
        }
        if (addend) {
            for_batch([&](Quad &sum, int at) { sum.add(addend + start + at); });
        }
        if (bias) {
            for_batch([&](Quad &sum, int at) { sum.add(bias + at); });
        }
        if (addend || bias) {
            for_batch([&](Quad &sum, int at) { sum.store(residual + at); });
        }
        for_batch([&](Quad &sum, int) { squares = sum.add_squares_to(squares); });
    }
    float factor = inverse_rms(block_reduce<THREADS>(squares, Sum()), width, stream.epsilon);
    for (int at = threadIdx.x * 4; at < width; at += THREADS * 4) {
        Quad values = Quad::load(residual + at); /* still in cache */
        values.scale(factor, stream.norm_weight + at);
        values.store(static_cast<T *>(stream.normed) + start + at);
    }
}

/* A token of another shard's gets zeros, which the all-reduce fills. */
static __global__ void gather_embeddings(DeviceStep step, const int32_t *slots, VocabRange vocab,
                                         const uint4 *table, int vectors, uint4 *rows) {
    int32_t token = step.places[blockIdx.x].token;
    if (int(blockIdx.x) < step.shape.decode_tokens) {
        token = slots[token];
    }
    int64_t row = token - vocab.first;
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        rows[int64_t(blockIdx.x) * vectors + i] =
            row >= 0 && row < vocab.count ? table[row * vectors + i] : uint4{};
    }
}

/* `addend` holds all of the step's rows, or is null. */
static void finish(Device *device, Rows rows, ResidualNorm stream, void *addend, const float *bias,
                   bool replaces) {
    int width = device->geometry.hidden_size;
    stream.residual += rows.first * width;
    stream.normed = rows.in(stream.normed, width);
    if (addend) {
        addend = rows.in(addend, width);
        all_reduce(device, addend, rows.count * width, area(device, AREA_SLICES));
    }
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch(device, add_and_norm<T>, {rows.count, THREADS}, stream, width,
               static_cast<const T *>(addend), bias, replaces);
    });
}

void embed_norm(Device *device, const DeviceStep *step, const Matrix *table,
                const ResidualNorm *stream) {
    await_finished(device);
    auto *embedded = area<uint4>(device, AREA_NARROW);
    launch(device, gather_embeddings, {step->shape.tokens, THREADS}, *step,
           area<int32_t>(device, AREA_SLOTS), vocab_range(device),
           static_cast<const uint4 *>(table->data), device->geometry.hidden_size / VECTOR_VALUES,
           embedded);
    finish(device, {0, step->shape.tokens}, *stream, embedded, nullptr, true);
}

void linear_add_norm(Device *device, const DeviceStep *step, const void *input,
                     const Matrix *weights, const float *bias, const ResidualNorm *stream) {
    ProductShape shape = dense_shape(weights->rows, weights->columns, residual_output(device));
    void *addend = shape.kind == Output::ACTIVATIONS ? area(device, AREA_NARROW) : nullptr;
    auto produce = [&](Rows rows) {
        void *output =
            addend ? rows.in(addend, shape.outputs) : stream->residual + rows.first * shape.outputs;
        multiply(device, shape, rows.count, rows.in(input, shape.inputs), weights->data, output);
    };
    produce_and_finish(device, step, produce,
                       [&](Rows rows) { finish(device, rows, *stream, addend, bias, false); });
}

} // namespace gpu
