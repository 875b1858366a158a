/* Matrix products through cuBLASLt, with bits that do not depend on the number of rows. */
#ifndef LLMBATCH_CUDA_PRODUCT_H
#define LLMBATCH_CUDA_PRODUCT_H

#include "device.h"

namespace gpu {

enum class Output { ACTIVATIONS, FLOATS, ADDED_TO_FLOATS };

/* output[rows, outputs] = input[rows, inputs] * weights[outputs, inputs]' */
struct ProductShape {
    int64_t outputs, inputs;
    int64_t output_stride;
    Output kind;
};

inline ProductShape dense_shape(int64_t outputs, int64_t inputs, Output kind) {
    return {outputs, inputs, outputs, kind};
}

/* A single shard adds straight to the residual, which spares the norm half of its traffic. */
inline Output residual_output(const Device *device) {
    const Geometry &geometry = device->geometry;
    return geometry.shards == 1 && !geometry.arithmetic.has_addend_norms ? Output::ADDED_TO_FLOATS
                                                                         : Output::ACTIVATIONS;
}

inline ProductShape head_shape(const Device *device) {
    return {round_up(vocab_range(device).count, VECTOR_VALUES), device->geometry.hidden_size,
            device->geometry.vocab_stride, Output::FLOATS};
}

Products *products_create(Device *device);
void products_free(Products *products);

/* Finds fast algorithms for the shapes that the Geometry implies. It borrows the memory of the
 * largest product. For other shapes, one algorithm serves every row count. */
void products_plan(Device *device);

void multiply(Device *device, const ProductShape &shape, int64_t rows, const void *input,
              const void *weights, void *output);

/* To activations. An FP8 matrix goes to multiply_tiles(). */
void multiply_by(Device *device, int64_t rows, const void *input, const Matrix *weights,
                 void *output);

inline int64_t output_value_bytes(const ProductShape &shape) {
    return shape.kind == Output::ACTIVATIONS ? ACTIVATION_BYTES : sizeof(float);
}

} // namespace gpu

#endif
