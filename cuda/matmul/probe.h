/* The test of batch invariance: whether two GEMM algorithms, or one at two sizes, give equal bits.
 *
 * All rows of the input are alike, and the second half of each sum repeats the first with the
 * opposite sign. What is left is nothing but rounding error, so any change of order shows. */
#ifndef LLMBATCH_CUDA_MATMUL_PROBE_H
#define LLMBATCH_CUDA_MATMUL_PROBE_H

#include "gemm.h"

namespace gpu {

constexpr int64_t PROBE_ROWS = 333; /* whole and partial tiles of any size */

class Probe {
  public:
    void *weights = nullptr, *input = nullptr, *output = nullptr;

    /* Borrows device memory, if there is enough. The weights have `extra_rows` before the shape's,
     * whose sums do not cancel. The output lies in `spare` if it fits there, as the logits do,
     * which come last and might find no other room. */
    Probe(Device *device, const GemmShape &shape, int64_t rows, int64_t extra_rows, Arena spare);
    ~Probe();
    Probe(const Probe &) = delete;

    bool has_memory() const {
        return weights;
    }

    /* Holds the stream up for a moment, so that what is timed next does not wait for the host. */
    void stall() const;
    void reset_output(int64_t rows) const;
    void expect_first_row() const;
    /* Waits. Whether each of the output's rows has the expected bits. */
    bool matches(int64_t rows) const;

  private:
    Device *device;
    GemmShape shape;
    void *expected_row = nullptr, *differs = nullptr;
};

} // namespace gpu

#endif
