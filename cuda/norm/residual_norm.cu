/* The fused residual add and RMSNorm, which ends the embedding and every sublayer.
 *
 * A block takes a token. Its first pass adds the addend and the bias to the float32 residual and
 * sums the squares; its second finds the row still in cache, and writes the norm in 16 bits. So the
 * residual is read from memory once, where separate kernels would read it twice. */
#include "residual_norm.h"

#include <optional>

#include "../collectives/communicator.h"
#include "../common/prefetch.cuh"
#include "../matmul/gemm.h"
#include "../runtime/operations.h"

namespace gpu {

constexpr int THREADS = 256;
/* A thread has a BATCH of loads in flight. Where few tokens leave nothing else to hide their
 * latency, and a row has more, the batch is deep. */
constexpr int USUAL_BATCH = 4, DEEP_BATCH = 8;
using Quad = Floats<4>;

/* What goes into a token's residual. Without values or a bias, the residual is only read. */
template <class T> struct Addend {
    const T *values;
    const float *bias;
    bool is_embedding; /* the values, times embedding_scale, replace the residual */
    float embedding_scale;

    DEVICE_INLINE Quad load(int64_t start, int at) const {
        Quad sum = Quad::load(values + start + at);
        if (bias) {
            sum.add(bias + at);
        }
        return sum;
    }
};

/* Calls `use` with each of a thread's batch from `first` on, and its column. */
template <int BATCH, class Use>
static DEVICE_INLINE void for_each_quad(Quad (&batch)[BATCH], int first, int width, Use use) {
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        if (first + i * THREADS * 4 < width) {
            use(batch[i], first + i * THREADS * 4);
        }
    }
}

/* The same for a `use` that only loads. The compiler overlaps no loads across a branch, so a deep
 * batch repeats the row's last quad where it would pass the end. Another thread may be storing
 * that quad, so the value must go unused. */
template <int BATCH, class Use>
static DEVICE_INLINE void load_each_quad(Quad (&batch)[BATCH], int first, int width, Use use) {
    if constexpr (BATCH == DEEP_BATCH) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            use(batch[i], min(first + i * THREADS * 4, width - 4));
        }
    } else {
        for_each_quad(batch, first, width, use);
    }
}

/* These return the thread's part of the new residual's sum of squares. */
template <int BATCH, class T>
static DEVICE_INLINE float add(float *residual, Addend<T> addend, int64_t start, int width) {
    float squares = 0;
    for (int first = threadIdx.x * 4; first < width; first += BATCH * THREADS * 4) {
        Quad sums[BATCH] = {};
        auto for_batch = [&](auto use) {
            for_each_quad(sums, first, width, use);
        };
        if (addend.is_embedding) {
            for_batch([&](Quad &sum, int at) {
                sum.add(addend.values + start + at, addend.embedding_scale);
            });
        } else {
            for_batch([&](Quad &sum, int at) { sum = Quad::load(residual + at); });
            if (addend.values) {
                for_batch([&](Quad &sum, int at) { sum.add(addend.values + start + at); });
            }
        }
        if (addend.bias) {
            for_batch([&](Quad &sum, int at) { sum.add(addend.bias + at); });
        }
        if (addend.values || addend.bias) {
            for_batch([&](Quad &sum, int at) { sum.store(residual + at); });
        }
        for_batch([&](Quad &sum, int) { squares = sum.add_squares_to(squares); });
    }
    return squares;
}

/* From a function that gives the quad at a column of a row, one that gives that of its RMS norm.
 * The whole block calls it. */
template <int BATCH, class Row>
static DEVICE_INLINE auto normed_row(Row row, const float *weights, int width, float epsilon) {
    float squares = 0;
    for (int first = threadIdx.x * 4; first < width; first += BATCH * THREADS * 4) {
        Quad batch[BATCH] = {};
        load_each_quad(batch, first, width, [&](Quad &values, int at) { values = row(at); });
        for_each_quad(batch, first, width,
                      [&](Quad &values, int) { squares = values.add_squares_to(squares); });
    }
    const float factor = inverse_rms(block_reduce<THREADS>(squares, Sum()), width, epsilon);
    return [=](int at) {
        Quad values = row(at);
        values.scale(factor, weights + at);
        return values;
    };
}

template <int BATCH, class Row>
static DEVICE_INLINE float add_row(const ResidualNorm &stream, Row row, int64_t start, int width) {
    const float scale = stream.residual_scale ? *stream.residual_scale : 1;
    float squares = 0;
    float *residual = stream.residual + start;
    for (int first = threadIdx.x * 4; first < width; first += BATCH * THREADS * 4) {
        Quad sums[BATCH] = {};
        load_each_quad(sums, first, width, [&](Quad &sum, int at) {
            sum = row(at);
            sum.add(residual + at);
        });
        for_each_quad(sums, first, width, [&](Quad &sum, int at) {
#pragma unroll
            for (float &value : sum.values) {
                value *= scale;
            }
            sum.store(residual + at);
            squares = sum.add_squares_to(squares);
        });
    }
    return squares;
}

template <int BATCH, bool IS_BRANCH, class T>
static DEVICE_INLINE float add_normed(const ResidualNorm &stream, Addend<T> addend, int64_t start,
                                      int width) {
    auto own = normed_row<BATCH>([=](int at) { return addend.load(start, at); },
                                 stream.addend_weight, width, stream.epsilon);
    if constexpr (IS_BRANCH) {
        T *branch = static_cast<T *>(stream.branch) + start;
        if (!stream.sum_weight) {
            for (int at = threadIdx.x * 4; at < width; at += THREADS * 4) {
                own(at).store(branch + at);
            }
            return add<BATCH>(stream.residual + start, Addend<T>{}, start, width);
        }
        auto both = [=](int at) {
            Quad sum = own(at);
            sum.add(branch + at);
            return sum;
        };
        return add_row<BATCH>(stream,
                              normed_row<BATCH>(both, stream.sum_weight, width, stream.epsilon),
                              start, width);
    } else {
        return add_row<BATCH>(stream, own, start, width);
    }
}

/* A block takes a token. */
template <class T, bool IS_BRANCH, int BATCH>
static __global__ void __launch_bounds__(THREADS)
    add_and_norm(ResidualNorm stream, int width, Addend<T> addend) {
    prefetch_small_weight(stream.norm_weight, width);
    prefetch_small_weight(stream.addend_weight, width);
    prefetch_small_weight(addend.bias, width);
    take_turn();
    int64_t start = int64_t(blockIdx.x) * width;
    float *residual = stream.residual + start;
    float squares = stream.addend_weight
                        ? add_normed<BATCH, IS_BRANCH>(stream, addend, start, width)
                        : add<BATCH>(residual, addend, start, width);
    float factor = inverse_rms(block_reduce<THREADS>(squares, Sum()), width, stream.epsilon);
    for (int first = threadIdx.x * 4; first < width; first += BATCH * THREADS * 4) {
        Quad batch[BATCH] = {};
        for_each_quad(batch, first, width, [&](Quad &values, int at) {
            values = Quad::load(residual + at); /* still in cache */
        });
        if (stream.norm_weight) {
            for_each_quad(batch, first, width, [&](Quad &values, int at) {
                values.scale(factor, stream.norm_weight + at);
            });
        }
        for_each_quad(batch, first, width, [&](Quad &values, int at) {
            values.store(static_cast<T *>(stream.normed) + start + at);
        });
    }
}

/* The table is sharded by vocabulary. A shard writes zeros for a token that it lacks, so the
 * all-reduce leaves every token's row. */
static __global__ void gather_embeddings(const TokenPlace *places, const int32_t *slots,
                                         VocabRange vocab, const uint4 *table, int vectors,
                                         uint4 *rows) {
    int32_t token = places[blockIdx.x].token;
    if (token < 0) {
        token = slots[slot_reference(token)];
    }
    int64_t row = token - vocab.first;
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        rows[int64_t(blockIdx.x) * vectors + i] =
            row >= 0 && row < vocab.count ? table[row * vectors + i] : uint4{};
    }
}

/* `addend` holds all of the step's, or is null. */
static void update_rows(Device *device, Rows rows, ResidualNorm stream, const void *addend,
                        const float *bias, std::optional<float> embedding_scale = {}) {
    int width = device->blueprint.hidden_size;
    stream.residual += rows.first * width;
    stream.normed = rows.in(stream.normed, width);
    stream.branch = stream.branch ? rows.in(stream.branch, width) : nullptr;
    addend = addend ? rows.in(addend, width) : nullptr;
    const bool is_deep = !stream.branch && width > USUAL_BATCH * THREADS * 4 &&
                         rows.count <= 2 * device->multiprocessors;
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        auto run = [&](auto kernel) {
            launch_early(device, kernel, {rows.count, THREADS}, stream, width,
                         Addend<T>{static_cast<const T *>(addend), bias,
                                   embedding_scale.has_value(), embedding_scale.value_or(0)});
        };
        if (is_deep || device->is_rehearsing) {
            run(add_and_norm<T, false, DEEP_BATCH>);
        }
        if (!is_deep || device->is_rehearsing) {
            run(stream.branch ? add_and_norm<T, true, USUAL_BATCH>
                              : add_and_norm<T, false, USUAL_BATCH>);
        }
    });
}

static bool divides_rows(const Device *device, const DeviceStep &step, const ResidualNorm &stream) {
    return stream.may_divide_rows && dividing_rows_pays(device, step.shape.tokens);
}

static void gather_norms(Device *device, Rows rows, const ResidualNorm &stream) {
    const int width = device->blueprint.hidden_size;
    all_gather(device, rows.in(stream.normed, width),
               part_rows(device, rows) * width * ACTIVATION_BYTES);
}

/* The shards' sum, the add and the norm of `rows`. An all-reduce ends by gathering the sums. Shards
 * that divide the rows gather the norms instead, for the same bits and the same traffic. */
static void finish(Device *device, const DeviceStep &step, Rows rows, const ResidualNorm &stream,
                   void *addend, const float *bias, std::optional<float> embedding_scale = {}) {
    const int width = device->blueprint.hidden_size;
    if (divides_rows(device, step, stream)) {
        reduce_scatter(device, rows.in(addend, width), part_rows(device, rows) * width,
                       device->work.slices);
        update_rows(device, own_part(device, rows), stream, addend, bias, embedding_scale);
        gather_norms(device, rows, stream);
    } else {
        all_reduce(device, rows.in(addend, width), rows.count * width, device->work.slices);
        update_rows(device, rows, stream, addend, bias, embedding_scale);
    }
}

void embed_norm(Device *device, const DeviceStep &step, const Matrix *table, float scale,
                const ResidualNorm *stream) {
    REQUIRE(table->use == USE_EMBEDDING || table->use == USE_HEAD);
    auto *embedded = static_cast<uint4 *>(device->work.addend);
    launch(device, gather_embeddings, {step.shape.tokens, THREADS}, step.places, device->work.slots,
           vocab_range(device), static_cast<const uint4 *>(table->data),
           device->blueprint.hidden_size / VECTOR_VALUES, embedded);
    ResidualNorm plain = *stream;
    plain.addend_weight = nullptr;
    for_each_run(device, step.shape.tokens,
                 [&](Rows rows) { finish(device, step, rows, plain, embedded, nullptr, scale); });
}

void norm(Device *device, const DeviceStep &step, const ResidualNorm *stream) {
    REQUIRE(!stream->addend_weight);
    if (!divides_rows(device, step, *stream)) {
        update_rows(device, {0, step.shape.tokens}, *stream, nullptr, nullptr);
        return;
    }
    for_each_run(device, step.shape.tokens, [&](Rows rows) {
        update_rows(device, own_part(device, rows), *stream, nullptr, nullptr);
        gather_norms(device, rows, *stream);
    });
}

void produce_add_norm(Device *device, const DeviceStep &step, const AddendWork &produce,
                      const float *bias, const ResidualNorm *stream) {
    void *addend = device->work.addend;
    produce_and_finish(
        device, step,
        [&](Rows rows) { produce(rows, rows.in(addend, device->blueprint.hidden_size)); },
        [&](Rows rows) { finish(device, step, rows, *stream, addend, bias); });
}

void linear_add_norm(Device *device, const DeviceStep &step, const void *input,
                     const Matrix *weights, const float *bias, const ResidualNorm *stream) {
    expect_use(device, weights, stream->addend_weight ? USE_NORMED_ADDEND : USE_ADDEND);
    if (addend_output(device, weights->use) == Output::ADDED_TO_FLOATS && !weights->scales) {
        cublas_gemm(device, dense_shape(weights->rows, weights->columns, Output::ADDED_TO_FLOATS),
                    step.shape.tokens, input, weights->data, stream->residual);
        update_rows(device, {0, step.shape.tokens}, *stream, nullptr, bias);
        return;
    }
    auto produce = [&](Rows rows, void *addend) {
        matrix_gemm(device, rows.count, rows.in(input, weights->columns), weights, addend);
    };
    produce_add_norm(device, step, produce, bias, stream);
}

} // namespace gpu
