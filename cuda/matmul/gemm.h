/* The GEMM of a Matrix: cuBLASLt's for 16-bit weights, held to batch invariance, so that a row's
 * bits do not depend on the number of rows. */
#ifndef LLMBATCH_CUDA_MATMUL_GEMM_H
#define LLMBATCH_CUDA_MATMUL_GEMM_H

#include "../runtime/device.h"

namespace gpu {

enum class Output { ACTIVATIONS, FLOATS, ADDED_TO_FLOATS };

/* output[rows, outputs] = input[rows, inputs] * weights[outputs, inputs]' */
struct GemmShape {
    int64_t outputs, inputs;
    int64_t output_stride;
    Output kind;
};

inline GemmShape dense_shape(int64_t outputs, int64_t inputs, Output kind) {
    return {outputs, inputs, outputs, kind};
}

/* A lone shard accumulates straight into the residual, which halves the norm's traffic. */
inline Output addend_output(const Device *device, MatrixUse use) {
    bool adds_directly = device->blueprint.shards == 1 && use == USE_ADDEND;
    return adds_directly ? Output::ADDED_TO_FLOATS : Output::ACTIVATIONS;
}

inline GemmShape head_shape(const Device *device) {
    return {round_up(vocab_range(device).count, VECTOR_VALUES), device->blueprint.hidden_size,
            device->blueprint.head.vocab_stride, Output::FLOATS};
}

Cublas *cublas_create(Device *device);
void cublas_free(Cublas *cublas);

/* Finds and probes the algorithms for the GEMM that a 16-bit matrix is for, unless that shape has
 * them already. It borrows room for such a matrix, so it comes before the matrix has its `data`. */
void register_gemm(Device *device, Matrix *matrix);

/* Likewise for a shape, and tells whether library_gemm() gives it the bits of tiled_gemm(). */
bool register_twin_of_own(Device *device, const GemmShape &shape);

/* Fails the device unless the matrix was created, and so registered, for `use`. */
void expect_use(Device *device, const Matrix *matrix, MatrixUse use);

/* gated_linear.cu. Whether our GEMM with the gate in its epilogue gives the bits of cuBLASLt's GEMM
 * and the gate's own kernel, so that a step may take whichever is faster. */
bool probe_fused_gate(Device *device, int64_t width, int64_t hidden_size);

/* Few rows may go to tiled_gemm(), for the same bits, and all do if cuBLASLt has no batch-invariant
 * algorithm. Fails the device if no matrix has registered the shape. */
void cublas_gemm(Device *device, const GemmShape &shape, int64_t rows, const void *input,
                 const void *weights, void *output);

/* Always on cuBLASLt, whose kernels never read their weights early. */
void library_gemm(Device *device, const GemmShape &shape, int64_t rows, const void *input,
                  const void *weights, void *output);

/* widened_gemm.cu. Sets an FP8 matrix's widened_rows, which stay 0 unless widened_gemm() can take
 * it and gives the bits of tiled_gemm(). The output is activations. */
void register_widening(Device *device, Matrix *matrix);
bool widening_pays(Device *device, const Matrix &weights, int64_t rows);
void widened_gemm(Device *device, int64_t rows, const void *input, const Matrix &weights,
                  void *output);

/* The output is activations. A 16-bit matrix goes to cublas_gemm(), and FP8 to tiled_gemm() or
 * widened_gemm(). */
void matrix_gemm(Device *device, int64_t rows, const void *input, const Matrix *weights,
                 void *output);

inline int64_t output_value_bytes(const GemmShape &shape) {
    return shape.kind == Output::ACTIVATIONS ? ACTIVATION_BYTES : sizeof(float);
}

} // namespace gpu

#endif
