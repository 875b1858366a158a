/* How much of the shards' all-reduces the GEMMs hide, measured on one GPU.
 *
 * It runs one shard's GEMMs of Llama-3-70B's layers through the real overlap.cpp. In NCCL's place
 * is a kernel of its size, each of whose blocks holds a multiprocessor for as long as NVLink would
 * take. That kernel moves no data, so what NCCL takes of the memory's bandwidth does not show. */
#include <cstdio>

#include "../../cuda/collectives/overlap.h"
#include "../../cuda/common/kernel.cuh"
#include "../../cuda/matmul/gemm.h"
#include "../../cuda/runtime/operations.h"

using namespace gpu;

constexpr int TOKENS = 8448, HIDDEN = 8192, MLP = 28672, QKV = 10240, LAYERS = 24;
constexpr double LINK_BYTES_A_SECOND = 350e9;
/* With so much, a block cannot share a multiprocessor with a GEMM's, as NCCL's cannot. */
constexpr int STAND_IN_THREADS = 640, STAND_IN_SHARED_BYTES = 80 * KIB;

static __global__ void hold_multiprocessor(uint64_t nanoseconds) {
    auto now = [] {
        uint64_t time;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
        return time;
    };
    for (uint64_t start = now(); now() - start < nanoseconds;) {
        __nanosleep(200);
    }
}

/* Stands for the add and the norm of a shard's own rows, which move about so many bytes. */
static __global__ void touch_rows(const uint4 *from, uint4 *to, int passes) {
    for (int64_t at = threadIdx.x; at < int64_t{passes} * HIDDEN / VECTOR_VALUES;
         at += blockDim.x) {
        int64_t index = int64_t{blockIdx.x} * passes * HIDDEN / VECTOR_VALUES + at;
        to[index] = from[index];
    }
}

enum class Way { NO_LINKS, IN_TURN, HALVES, HALVES_WITH_ROOM };

struct Shard {
    Device *device;
    int shards;
    Matrix *qkv, *out, *down;
    GatedLinear gated;
    void *normed, *projected, *spare;
};

static Matrix *random_matrix(Device *device, MatrixUse use, int64_t rows, int64_t columns,
                             bool is_fp8) {
    std::vector<float> scales(rows, 0.07F / FLOAT8_MAX);
    MatrixSpec spec = {};
    spec.rows = rows;
    spec.columns = columns;
    spec.use = use;
    spec.type = is_fp8 ? TYPE_FLOAT8 : TYPE_BFLOAT16;
    spec.scales = {1, columns, scales.data(), 0};
    Matrix *matrix = matrix_create(device, &spec);
    WeightSlice slice = {nullptr, TYPE_BFLOAT16,  rows, columns,
                         columns, uint64_t(rows), 0,    nullptr};
    matrix_write(device, matrix, 0, &slice);
    return matrix;
}

static Shard open_shard(int shards, bool is_fp8) {
    DeviceOptions options = {};
    options.threads = 1;
    options.activation_type = TYPE_BFLOAT16;
    Error error;
    Device *device = gpu::open(&options, &error);
    if (!device) {
        die("%s", error.message);
    }
    Blueprint blueprint = {};
    blueprint.shards = blueprint.shape_count = 1;
    blueprint.hidden_size = HIDDEN;
    blueprint.shapes[0].kind = SUBLAYER_MLP;
    blueprint.shapes[0].mlp.width = MLP / shards;
    blueprint.shapes[0].fp8_columns = HIDDEN;
    blueprint.head.vocab_size = blueprint.head.vocab_stride = 256;
    StepLimits &limits = blueprint.limits;
    limits.max_tokens = limits.max_length = TOKENS;
    limits.max_spans = limits.max_blocks = limits.max_targets = limits.slots = 1;
    limits.block_tables = 1;
    prepare(device, &blueprint);
    device->blueprint.shards = shards;
    device->collective_multiprocessors = COLLECTIVE_MULTIPROCESSORS;
    Shard shard = {};
    shard.device = device;
    shard.shards = shards;
    shard.qkv = random_matrix(device, USE_LINEAR, QKV / shards, HIDDEN, is_fp8);
    shard.out = random_matrix(device, USE_ADDEND, HIDDEN, HIDDEN / shards, is_fp8);
    shard.down = random_matrix(device, USE_ADDEND, HIDDEN, MLP / shards, is_fp8);
    shard.gated.shape = blueprint.shapes[0].mlp;
    shard.gated.gate_up = random_matrix(device, USE_GATED, 2 * MLP / shards, HIDDEN, is_fp8);
    /* Zeros would draw less power than real activations do. */
    Matrix *noise = random_matrix(device, USE_EMBEDDING, TOKENS, HIDDEN, false);
    shard.normed = noise ? noise->data : nullptr;
    shard.projected = gpu::allocate(device, int64_t{TOKENS} * HIDDEN * ACTIVATION_BYTES);
    shard.spare = gpu::allocate(device, int64_t{TOKENS} * HIDDEN * ACTIVATION_BYTES);
    if (!synchronize(device, &error)) {
        die("%s", error.message);
    }
    return shard;
}

static void stand_in_for_sum(const Shard &shard, Rows rows) {
    constexpr int NORM_PASSES = 3;
    double bytes = double(rows.count) * HIDDEN * ACTIVATION_BYTES * (1 - 1.0 / shard.shards);
    Launch nccl = {COLLECTIVE_MULTIPROCESSORS, STAND_IN_THREADS, STAND_IN_SHARED_BYTES, 1,
                   shard.device->is_hopper ? 2 : 1};
    auto nanoseconds = uint64_t(bytes / LINK_BYTES_A_SECOND * 1e9);
    auto touch = [&](int passes) {
        launch(shard.device, touch_rows, {rows.count / shard.shards, 256},
               static_cast<const uint4 *>(shard.normed), static_cast<uint4 *>(shard.spare), passes);
    };
    launch(shard.device, hold_multiprocessor, nccl, nanoseconds);
    touch(shard.shards / 2);
    touch(NORM_PASSES);
    launch(shard.device, hold_multiprocessor, nccl, nanoseconds);
}

static void run_sublayer(const Shard &shard, Way way, const RowsWork &begin, const Matrix *end) {
    Device *device = shard.device;
    DeviceStep step = {};
    step.shape.tokens = TOKENS;
    RowsWork produce = [&](Rows rows) {
        matrix_gemm(device, rows.count, rows.in(shard.normed, end->columns), end,
                    rows.in(device->work.addend, HIDDEN));
    };
    use_finished(device, step, begin);
    if (way >= Way::HALVES) {
        produce_and_finish(device, step, produce,
                           [&](Rows rows) { stand_in_for_sum(shard, rows); });
        return;
    }
    produce({0, TOKENS});
    if (way == Way::IN_TURN) {
        stand_in_for_sum(shard, {0, TOKENS});
    }
}

static double layer_seconds(const Shard &shard, Way way, int layers) {
    Device *device = shard.device;
    device->collective_multiprocessors =
        way == Way::HALVES_WITH_ROOM ? COLLECTIVE_MULTIPROCESSORS : 0;
    RowsWork project = [&](Rows rows) {
        linear(device, rows, shard.normed, shard.qkv, shard.projected);
    };
    RowsWork gate = [&](Rows rows) {
        gated_linear(device, rows, shard.normed, &shard.gated, shard.projected);
    };
    double start = clock_seconds();
    for (int layer = 0; layer < layers; layer++) {
        run_sublayer(shard, way, project, shard.out);
        run_sublayer(shard, way, gate, shard.down);
    }
    await_finished(device);
    Error error;
    if (!synchronize(device, &error)) {
        die("%s", error.message);
    }
    return (clock_seconds() - start) / layers;
}

int main() {
    printf("ms a layer, without attention: no sums, sums in turn, in halves, and with %d "
           "multiprocessors left\n",
           COLLECTIVE_MULTIPROCESSORS);
    for (int shards : {4, 8}) {
        for (bool is_fp8 : {false, true}) {
            Shard shard = open_shard(shards, is_fp8);
            printf("%d shards, %-8s", shards, is_fp8 ? "FP8" : "bfloat16");
            for (Way way : {Way::NO_LINKS, Way::IN_TURN, Way::HALVES, Way::HALVES_WITH_ROOM}) {
                (void)layer_seconds(shard, way, LAYERS / 2); /* the clock settles */
                printf("%8.3f", 1e3 * layer_seconds(shard, way, LAYERS));
            }
            printf("\n");
            (void)fflush(stdout);
            gpu::close(shard.device);
        }
    }
    return 0;
}
