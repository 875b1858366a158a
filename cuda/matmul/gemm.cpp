/* Batch-invariant GEMMs on cuBLASLt, autotuned at start-up.
 *
 * Left alone, the library picks its algorithm by the number of rows, and algorithms sum in
 * different orders. So each shape has one reference algorithm, which depends on the card, the
 * library and the shape alone, and defines the bits. Split-K is ruled out for it and for all
 * others. Another algorithm takes over a bucket of row counts only if it is faster there and a
 * probe shows the reference's bits in every row, at both ends of the bucket. Timing decides speed,
 * never results. Our own GEMM takes the fewest rows on Hopper, if it passes the same probe,
 * and every row of a shape for which no algorithm does. */
#include "gemm.h"

#include <cublasLt.h>

#include <algorithm>

#include "../runtime/operations.h"
#include "probe.h"
#include "tiled_gemm.h"

extern "C" {
#include "llmbatch/base/log.h"
}

namespace gpu {

/* From 64 to 1,024, those that step_shape_pad() gives: a tile that the rows fill only in part costs
 * more than a full one. */
constexpr int64_t BUCKET_ROWS[] = {16,  32,  64,  80,  96,   112,  128,  160,  192,  224,      256,
                                   288, 320, 352, 384, 416,  448,  480,  512,  576,  640,      704,
                                   768, 832, 896, 960, 1024, 1536, 2048, 4096, 8192, INT32_MAX};
constexpr int BUCKETS = COUNT_OF(BUCKET_ROWS);
constexpr int64_t REFERENCE_ROWS = 4096; /* that the reference is chosen for */
constexpr int CANDIDATES = 8;
/* Beyond these, half as many are timed: that takes longer, and the tile matters less. */
constexpr int64_t CLOSELY_TUNED_ROWS = 1024;
constexpr int MOST_CHOICES = CANDIDATES + 2; /* with the last bucket's, and the reference */
constexpr float WORTHWHILE_TIME = 0.97F;     /* of the best so far; less is noise */

using Algorithm = cublasLtMatmulAlgo_t;

struct Plan {
    GemmShape shape;
    Algorithm algorithms[BUCKETS];
    bool has_algorithms;
    bool own_agrees;     /* with them */
    bool may_leave_room; /* by our own for any rows, since it can be held to some multiprocessors */
};

struct Cublas {
    cublasLtHandle_t library;
    cublasLtMatmulDesc_t operation;
    cublasLtMatmulPreference_t preference;
    cudaEvent_t marks[MOST_CHOICES + 1]; /* between timed launches */
    std::vector<Plan> plans;
};

static bool check(Device *device, cublasStatus_t status, const char *action) {
    if (status != CUBLAS_STATUS_SUCCESS) {
        fail(device, "cuBLASLt failed to %s: %s", action, cublasLtGetStatusString(status));
    }
    return !device->failed;
}

Cublas *cublas_create(Device *device) {
    auto *cublas = new Cublas();
    for (cudaEvent_t &mark : cublas->marks) {
        mark = create_event(device, cudaEventDefault);
    }
    check(device, cublasLtCreate(&cublas->library), "start");
    check(device, cublasLtMatmulDescCreate(&cublas->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
          "start");
    if (!check(device, cublasLtMatmulPreferenceCreate(&cublas->preference), "start")) {
        return cublas;
    }
    cublasOperation_t transposed = CUBLAS_OP_T;
    check(device,
          cublasLtMatmulDescSetAttribute(cublas->operation, CUBLASLT_MATMUL_DESC_TRANSA,
                                         &transposed, sizeof transposed),
          "start");
    auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
        check(device,
              cublasLtMatmulPreferenceSetAttribute(cublas->preference, name, &value, sizeof value),
              "start");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{CUBLAS_WORKSPACE_BYTES});
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_NONE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t{16});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, uint32_t{16});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t{16});
    return cublas;
}

void cublas_free(Cublas *cublas) {
    if (cublas->preference) {
        (void)cublasLtMatmulPreferenceDestroy(cublas->preference);
    }
    if (cublas->operation) {
        (void)cublasLtMatmulDescDestroy(cublas->operation);
    }
    if (cublas->library) {
        (void)cublasLtDestroy(cublas->library);
    }
    delete cublas;
}

/* cuBLAS is column-major, so it computes output' = weights * input'. */
struct Descriptors {
    cublasLtMatrixLayoutOpaque_t weights, input, output;

    Descriptors(Device *device, const GemmShape &shape, int64_t rows) {
        cudaDataType type =
            device->options.activation_type == TYPE_BFLOAT16 ? CUDA_R_16BF : CUDA_R_16F;
        cudaDataType output_type = shape.kind == Output::ACTIVATIONS ? type : CUDA_R_32F;
        for (cublasStatus_t status :
             {cublasLtMatrixLayoutInit(&weights, type, shape.inputs, shape.outputs, shape.inputs),
              cublasLtMatrixLayoutInit(&input, type, shape.inputs, rows, shape.inputs),
              cublasLtMatrixLayoutInit(&output, output_type, shape.outputs, rows,
                                       shape.output_stride)}) {
            check(device, status, "describe a matrix");
        }
    }
};

static cublasStatus_t run(Device *device, const GemmShape &shape, const Algorithm &algorithm,
                          int64_t rows, const void *input, const void *weights, void *output) {
    Descriptors matrices(device, shape, rows);
    float alpha = 1;
    float beta = shape.kind == Output::ADDED_TO_FLOATS ? 1 : 0;
    return cublasLtMatmul(device->cublas->library, device->cublas->operation, &alpha, weights,
                          &matrices.weights, input, &matrices.input, &beta, output,
                          &matrices.output, output, &matrices.output, &algorithm,
                          device->work.cublas_workspace, CUBLAS_WORKSPACE_BYTES, device->stream);
}

static Matrix as_matrix(const GemmShape &shape, const void *weights) {
    return {const_cast<void *>(weights), shape.outputs, shape.inputs, USE_LINEAR};
}

/* Our own GEMM writes whole vectors. */
static bool suits_own(const GemmShape &shape) {
    return shape.outputs % VECTOR_VALUES == 0 && shape.output_stride % VECTOR_VALUES == 0;
}

static void run_own(Device *device, const GemmShape &shape, int64_t rows, const void *input,
                    const void *weights, void *output) {
    Matrix matrix = as_matrix(shape, weights);
    Epilogue epilogue = Epilogue::ACTIVATIONS;
    if (shape.kind != Output::ACTIVATIONS) {
        epilogue = shape.kind == Output::FLOATS ? Epilogue::FLOATS : Epilogue::ADDED_TO_FLOATS;
    }
    TiledGemm gemm(rows, input, &matrix, epilogue, output);
    gemm.output_gap = int32_t(shape.output_stride - shape.outputs);
    tiled_gemm(device, gemm);
}

static bool splits_sums(const Algorithm &algorithm) {
    int32_t splits = 0;
    size_t written = 0;
    return cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
                                                &splits, sizeof splits,
                                                &written) != CUBLAS_STATUS_SUCCESS ||
           (splits != 0 && splits != 1);
}

/* The library's suggestions, best first. */
static std::vector<Algorithm> candidates(Device *device, const GemmShape &shape, int64_t rows,
                                         size_t most) {
    Cublas *cublas = device->cublas;
    Descriptors matrices(device, shape, rows);
    cublasLtMatmulHeuristicResult_t results[CANDIDATES];
    int count = 0;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        cublas->library, cublas->operation, &matrices.weights, &matrices.input, &matrices.output,
        &matrices.output, cublas->preference, CANDIDATES, results, &count);
    std::vector<Algorithm> found;
    for (int i = 0; status == CUBLAS_STATUS_SUCCESS && i < count && found.size() < most; i++) {
        if (results[i].state == CUBLAS_STATUS_SUCCESS && !splits_sums(results[i].algo)) {
            found.push_back(results[i].algo);
        }
    }
    return found;
}

/* Tries algorithms of one shape on a probe. */
class Trial {
  public:
    Trial(Device *device, const GemmShape &shape, const Probe &probe)
        : device(device), shape(shape), probe(probe) {
    }

    /* Makes the algorithm the reference, and tells whether it gives every row the same bits. */
    bool adopt(const Algorithm &algorithm) {
        probe.reset_output(PROBE_ROWS);
        if (!launch(algorithm, PROBE_ROWS)) {
            return false;
        }
        probe.expect_first_row();
        return probe.matches(PROBE_ROWS) && agrees(algorithm, 1);
    }

    bool agrees(const Algorithm &algorithm, int64_t rows) {
        probe.reset_output(rows);
        return launch(algorithm, rows) && probe.matches(rows);
    }

    bool own_agrees(int64_t rows) {
        probe.reset_output(rows);
        run_own(device, shape, rows, probe.input, probe.weights, probe.output);
        return probe.matches(rows);
    }

    /* Of each, with one wait for them all. */
    std::vector<float> milliseconds(const std::vector<Algorithm> &algorithms, int64_t rows) {
        cudaEvent_t *marks = device->cublas->marks;
        for (const Algorithm &algorithm : algorithms) {
            launch(algorithm, rows); /* loads its kernel */
        }
        probe.stall();
        check(device, cudaEventRecord(marks[0], device->stream), "record an event");
        for (size_t i = 0; i < algorithms.size(); i++) {
            launch(algorithms[i], rows);
            check(device, cudaEventRecord(marks[i + 1], device->stream), "record an event");
        }
        std::vector<float> times(algorithms.size());
        check(device, cudaEventSynchronize(marks[times.size()]), "try a GEMM");
        for (size_t i = 0; i < times.size() && !device->failed; i++) {
            check(device, cudaEventElapsedTime(&times[i], marks[i], marks[i + 1]), "time a GEMM");
        }
        return times;
    }

  private:
    bool launch(const Algorithm &algorithm, int64_t rows) {
        return !device->failed && run(device, shape, algorithm, rows, probe.input, probe.weights,
                                      probe.output) == CUBLAS_STATUS_SUCCESS;
    }

    Device *device;
    GemmShape shape;
    const Probe &probe;
};

static bool choose_reference(Device *device, Trial &trial, Plan &plan) {
    for (const Algorithm &reference : candidates(device, plan.shape, REFERENCE_ROWS, CANDIDATES)) {
        if (trial.adopt(reference)) {
            std::fill_n(plan.algorithms, BUCKETS, reference);
            return true;
        }
    }
    return false;
}

static Plan *find_plan(Device *device, const GemmShape &shape) {
    for (Plan &plan : device->cublas->plans) {
        if (plan.shape.outputs == shape.outputs && plan.shape.inputs == shape.inputs &&
            plan.shape.output_stride == shape.output_stride && plan.shape.kind == shape.kind) {
            return &plan;
        }
    }
    return nullptr;
}

/* An earlier one wins a near tie. */
static size_t fastest(const std::vector<float> &times) {
    size_t best = 0;
    for (size_t i = 1; i < times.size(); i++) {
        best = times[i] < times[best] * WORTHWHILE_TIME ? i : best;
    }
    return best;
}

/* False if no algorithm has the reference's bits throughout the bucket. */
static bool tune_bucket(Device *device, Trial &trial, Plan &plan, int bucket, int64_t max_rows) {
    int64_t fewest = bucket == 0 ? 1 : BUCKET_ROWS[bucket - 1] + 1;
    int64_t most = MIN(BUCKET_ROWS[bucket], max_rows);
    std::vector<Algorithm> choices = candidates(
        device, plan.shape, most, most <= CLOSELY_TUNED_ROWS ? CANDIDATES : CANDIDATES / 2);
    if (bucket > 0 && most <= CLOSELY_TUNED_ROWS) {
        choices.push_back(plan.algorithms[bucket - 1]);
    }
    choices.push_back(plan.algorithms[bucket]); /* the reference */
    std::vector<float> times = trial.milliseconds(choices, most);
    for (size_t best = fastest(times); times[best] < INFINITY; best = fastest(times)) {
        if (trial.agrees(choices[best], fewest) && trial.agrees(choices[best], most)) {
            plan.algorithms[bucket] = choices[best];
            return true;
        }
        times[best] = INFINITY;
    }
    return false;
}

/* NULL if the device has failed. */
static const Plan *find_or_add_plan(Device *device, const GemmShape &shape, int64_t max_rows) {
    if (const Plan *known = find_plan(device, shape); known || device->failed) {
        return device->failed ? nullptr : known;
    }
    Probe probe(device, shape, MAX(max_rows, PROBE_ROWS), 0, device->work.scratch);
    Trial trial(device, shape, probe);
    if (!probe.has_memory()) {
        fail(device, "too little memory is free to try a GEMM; end what else uses the GPU");
        return nullptr;
    }
    Plan &plan = device->cublas->plans.emplace_back();
    plan.shape = shape;
    plan.has_algorithms = choose_reference(device, trial, plan);
    for (int bucket = 0; bucket == 0 || BUCKET_ROWS[bucket - 1] < max_rows; bucket++) {
        plan.has_algorithms =
            plan.has_algorithms && tune_bucket(device, trial, plan, bucket, max_rows);
    }
    plan.own_agrees = plan.has_algorithms && suits_own(shape) && trial.own_agrees(1) &&
                      trial.own_agrees(SKINNY_TILE_ROWS);
    plan.may_leave_room = plan.own_agrees && has_skinny_gemm(device, as_matrix(shape, nullptr)) &&
                          device->collective_multiprocessors > 0 &&
                          trial.own_agrees(MAX(max_rows, PROBE_ROWS));
    return device->failed ? nullptr : &plan;
}

static void plan_gemm(Device *device, const GemmShape &shape, int64_t max_rows) {
    const bool is_new = !find_plan(device, shape);
    const Plan *plan = find_or_add_plan(device, shape, max_rows);
    if (!plan || plan->has_algorithms) {
        return;
    }
    if (!suits_own(shape)) {
        fail(device, "cuBLASLt %zu has no reproducible GEMM for weights of %ld by %ld",
             cublasLtGetVersion(), shape.outputs, shape.inputs);
    } else if (is_new) {
        log_warning("cuBLASLt %zu has no reproducible GEMM for weights of %ld by %ld, so "
                    "llmbatch's own takes them, which may be slower",
                    cublasLtGetVersion(), shape.outputs, shape.inputs);
    }
}

bool register_twin_of_own(Device *device, const GemmShape &shape) {
    const Plan *plan = find_or_add_plan(device, shape, device->blueprint.limits.max_tokens);
    return plan && plan->own_agrees;
}

/* Layers repeat their shapes, and one probe speaks for them all. */
static bool may_fuse_gate(Device *device, const Matrix *matrix) {
    for (const Matrix *earlier : device->matrices) {
        if (earlier->use == USE_GATED && !earlier->scales && earlier->rows == matrix->rows &&
            earlier->columns == matrix->columns) {
            return earlier->may_fuse_gate;
        }
    }
    return probe_fused_gate(device, matrix->rows / 2, matrix->columns);
}

void register_gemm(Device *device, Matrix *matrix) {
    auto plan_for_tokens = [&](Output kind) {
        plan_gemm(device, dense_shape(matrix->rows, matrix->columns, kind),
                  device->blueprint.limits.max_tokens);
    };
    switch (matrix->use) {
    case USE_HEAD:
        plan_gemm(device, head_shape(device), select_chunk_targets(&device->blueprint));
        break;
    case USE_LINEAR:
        plan_for_tokens(Output::ACTIVATIONS);
        break;
    case USE_GATED:
        plan_for_tokens(Output::ACTIVATIONS);
        matrix->may_fuse_gate = may_fuse_gate(device, matrix);
        break;
    case USE_ADDEND:
    case USE_NORMED_ADDEND:
        plan_for_tokens(addend_output(device, matrix->use));
        break;
    /* An embedding has no GEMM. The others run on our own, which is batch-invariant by design. */
    case USE_EMBEDDING:
    case USE_ROUTER:
    case USE_EXPERT_GATE_UP:
    case USE_EXPERT_DOWN:
    case USE_LATENT_UP:
        break;
    }
}

static void fail_unregistered(Device *device, int64_t rows, int64_t columns) {
    fail(device, "internal error: weights of %ld by %ld meet a GEMM that they did not register",
         rows, columns);
}

void expect_use(Device *device, const Matrix *matrix, MatrixUse use) {
    if (matrix->use != use) {
        fail_unregistered(device, matrix->rows, matrix->columns);
    }
}

void library_gemm(Device *device, const GemmShape &shape, int64_t rows, const void *input,
                  const void *weights, void *output) {
    const Plan *plan = find_plan(device, shape);
    if (!plan) {
        fail_unregistered(device, shape.outputs, shape.inputs);
    }
    if (device->failed || device->is_rehearsing) {
        return;
    }
    auto bucket = std::lower_bound(BUCKET_ROWS, BUCKET_ROWS + BUCKETS, rows) - BUCKET_ROWS;
    check(device, run(device, shape, plan->algorithms[bucket], rows, input, weights, output),
          "multiply");
}

void cublas_gemm(Device *device, const GemmShape &shape, int64_t rows, const void *input,
                 const void *weights, void *output) {
    const Plan *plan = find_plan(device, shape);
    const bool own_is_faster =
        rows <= SKINNY_TILE_ROWS && has_skinny_gemm(device, as_matrix(shape, weights));
    if (plan && (!plan->has_algorithms || (plan->own_agrees && own_is_faster) ||
                 (plan->may_leave_room && device->is_beside_collective))) {
        run_own(device, shape, rows, input, weights, output);
    } else {
        library_gemm(device, shape, rows, input, weights, output);
    }
}

void matrix_gemm(Device *device, int64_t rows, const void *input, const Matrix *weights,
                 void *output) {
    if (!weights->scales) {
        cublas_gemm(device, dense_shape(weights->rows, weights->columns, Output::ACTIVATIONS), rows,
                    input, weights->data, output);
        return;
    }
    const bool widens = widening_pays(device, *weights, rows);
    if (widens || (device->is_rehearsing && weights->widened_rows > 0)) {
        widened_gemm(device, rows, input, *weights, output);
    }
    if (!widens || device->is_rehearsing) {
        tiled_gemm(device, TiledGemm(rows, input, weights, Epilogue::ACTIVATIONS, output));
    }
}

void linear(Device *device, Rows rows, const void *input, const Matrix *weights, void *output) {
    expect_use(device, weights, USE_LINEAR);
    matrix_gemm(device, rows.count, rows.in(input, weights->columns), weights,
                rows.in(output, weights->rows));
}

} // namespace gpu
