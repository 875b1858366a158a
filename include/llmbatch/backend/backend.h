/* The seam between the one forward pass and a device. src/cpu and cuda/ each fill in a Backend.
 *
 * Threads. A Device is opened, used and closed by one thread, its worker. A process may hold many,
 * also on one GPU. Only abort() may come from another thread.
 *
 * Errors. A call without an Error reports nothing: the first failure sticks, later calls do
 * nothing, and synchronize() or wait() returns it.
 *
 * Memory. The device owns all that allocate() returns and every Matrix, until close(). All of it
 * is taken before the first step; inside a step nothing allocates, waits or reads back.
 *
 * Bits. A token's results depend on its own row alone: not on the other rows, its place in the
 * step, where its row was cut into spans, which blocks it was given, the Geometry's limits, or the
 * number of threads. Shards are summed in their order. Cache entries past a row's end may hold
 * anything, NaN included, and a NaN in one token must not reach an earlier one.
 *
 * Collective calls are made by every member of the group given to connect(), in the same order. */
#ifndef LLMBATCH_BACKEND_BACKEND_H
#define LLMBATCH_BACKEND_BACKEND_H

#include "llmbatch/backend/step.h"
#include "llmbatch/base/error.h"
#include "llmbatch/base/number_type.h"
#include "llmbatch/cluster/device_info.h"
#include "llmbatch/cluster/group.h"

typedef struct Device Device;
typedef struct DeviceStep DeviceStep; /* a Step as the device's kernels read it */
typedef struct Matrix Matrix;         /* weights [rows, columns], in the back end's own layout */

typedef struct {
    int32_t ordinal;
    int32_t threads;            /* host threads that it may keep busy, the worker included */
    NumberType activation_type; /* float32 on the CPU; bfloat16 or float16 on a GPU */
    bool use_graphs;
} DeviceOptions;

typedef enum {
    GATE_SILU,      /* g * sigmoid(g) */
    GATE_GELU_TANH, /* g * sigmoid(sqrt(8 / pi) * (g + 0.044715 * g^3)) */
} GateFunction;

/* How a family's arithmetic departs from Llama's, which is all zeros. It holds for the whole model,
 * so a back end can choose its kernels in prepare(). */
typedef struct {
    GateFunction gate;
    float embedding_scale; /* multiplies a token's row of the table, in float32; 0: none */
    /* A soft cap c makes c * tanh(x / c) of a finite x, in float32, and NaN of any other; 0: none.
     * Scores are capped after score_scale, and logits before anything is measured or drawn. */
    float score_cap, logit_cap;
    bool has_addend_norms; /* ResidualNorm.addend_weight may be set */
    bool has_fp8_weights;  /* matrix_create_fp8() may be called */
    int32_t expert_count, experts_per_token;
    bool renormalises_shares; /* see Experts */
} Arithmetic;

/* One shard's sizes, and the most that a step may hold. The limits are the same on all shards. */
typedef struct {
    int32_t shards;
    int32_t hidden_size;
    int32_t query_heads, kv_heads, head_size; /* this shard's; query_heads divides by kv_heads */
    /* This shard's columns of a dense MLP and of each expert; 0 where no layer has one. They are
     * multiples of MLP_ALIGNMENT, and with FP8 weights of FP8_ALIGNMENT. */
    int32_t mlp_size, expert_size;
    Arithmetic arithmetic;
    int32_t vocab_size; /* of the whole model */
    /* Shard s has the ids from s * vocab_stride up to the next shard's or vocab_size; at least
     * one, and perhaps fewer than top_count. The stride is a multiple of 8. */
    int32_t vocab_stride;
    int32_t top_count; /* at most vocab_size; 0 reports the whole vocabulary */
    int32_t draw_count;
    Temperatures temperatures;
    int32_t max_tokens, max_spans, max_blocks, max_targets; /* a Step's counts */
    int32_t max_length;                                     /* of a row */
    int32_t slots;
} Geometry;

/* The first two are the depth of one tensor-core instruction. */
enum { MLP_ALIGNMENT = 16, FP8_ALIGNMENT = 32, EXPERT_ROW_ALIGNMENT = 32 };

/* A rectangle of a checkpoint's tensor of `row_stride` columns, perhaps unaligned. With `data`
 * NULL, its element (r, c) is random_weight(random_key, random_start + r * row_stride + c). */
typedef struct {
    const void *data;
    NumberType type;
    int64_t rows, columns, row_stride;
    uint64_t random_key, random_start;
} WeightSlice;

/* The scales of an FP8 matrix: one for each tile of a regular grid that starts at its corner. The
 * weight at (r, c) is the float32 product of its byte's value and its tile's scale.
 *
 * A tile is either one whole row or a part of a checkpoint's block. Where a shard cuts through
 * blocks, the tiles are smaller and repeat a scale, so no weight is ever rounded again. With blocks
 * of 128 and heads of 64 or more, both sides are multiples of FP8_ALIGNMENT.
 *
 * A product may multiply its input by those weights, as the CPU does, or use FP8 tensor cores. It
 * then rounds each token's input to FP8 after dividing it by input_scale, or where that is 0 by
 * the greatest magnitude over FLOAT8_MAX, of that token's whole row or of each tile's width of it.
 * Which of these a device does must not depend on the step. */
typedef struct {
    int64_t tile_rows, tile_columns;
    const float *scales; /* [divide_up(rows, tile_rows), divide_up(columns, tile_columns)] */
    float input_scale;
} Fp8Scales;

/* In the structs below, pointers lead to device memory. Small weights are float32. */

/* The residual stream, and the RMS norm of it that the next product reads. */
typedef struct {
    float *residual; /* [tokens, hidden_size] */
    void *normed;    /* [tokens, hidden_size], activation type */
    const float *norm_weight;
    float epsilon;
    /* Unless NULL, what is added to the residual, with all shards and the bias in it, first gets
     * an RMS norm of its own with these weights. embed_norm() ignores it. */
    const float *addend_weight;
} ResidualNorm;

/* A mixture of gated MLPs. Every shard has expert_size columns of every expert, so its work does
 * not depend on the routing, and no token leaves its device.
 *
 * A token's router logits are normed * router', kept in float32. Its experts are those with the
 * experts_per_token greatest, ties by lower index, and all shards must get the same bits for them.
 * An expert's share is the softmax of its logit among all experts, or with renormalises_shares
 * among the chosen. The shard's addend is the float32 sum, by ascending index, of each chosen
 * expert's share times down * (gate function(gate * normed) .* (up * normed)).
 *
 * No expert has a capacity: a step has exactly tokens * experts_per_token pairs, which bounds
 * every buffer and launch. A token whose logits are NaN takes any experts and gets NaN. */
typedef struct {
    const Matrix *router; /* [expert_count, hidden_size], whole on every shard; never FP8 */
    /* For each expert in turn: expert_size rows of gate, then as many of up. */
    const Matrix *gate_up;
    /* For each expert in turn: hidden_size rows, padded to EXPERT_ROW_ALIGNMENT. */
    const Matrix *down;
} Experts;

typedef struct {
    /* [tokens, (query_heads + 2 * kv_heads) * head_size], activation type: q, then k, then v. */
    void *qkv;
    /* One layer's: blocks * BLOCK_TOKENS * kv_heads * head_size * 2 values of the activation
     * type. A block's bytes are contiguous; their order is the back end's. */
    void *cache;
    int32_t cache_blocks;
    const float *bias;                  /* over a whole row of qkv, or NULL */
    const float *query_norm, *key_norm; /* [head_size] RMS norm weights, or both NULL */
    float epsilon;
    /* [head_size / 2]. Element i turns with element i + head_size / 2 by the float32 product of
     * position and frequency, and both are multiplied by rope_scale. */
    const float *rope_frequencies;
    float rope_scale;
    float score_scale;
    int32_t window; /* position p sees those above p - window; 0: all up to p */
} Attention;

/* Enqueues the operations of a step. It may be recorded once and replayed for later steps, so what
 * it enqueues must depend on nothing but `context`, which is the same at every call. */
typedef void ForwardPass(void *context, const DeviceStep *step);

typedef struct {
    const char *name; /* as --device spells it */

    /* The devices that this process sees, without opening a context on any; the caller frees the
     * list. No driver or no device is an empty list; a driver too old for the build, an error. */
    bool (*list_devices)(DeviceInfo **devices, int32_t *count, Error *error);
    /* Whether the kernels take these sizes and this arithmetic. Needs no device. */
    bool (*supports)(const Geometry *geometry, Error *error);

    Device *(*open)(const DeviceOptions *options, Error *error);
    void (*close)(Device *device); /* collective once connected; accepts NULL */
    /* Releases peers that wait for this device. Only the process's exit may follow. */
    void (*abort)(Device *device);

    /* Collective. Joins the group, which outlives the device, and checks one all-reduce, all
     * within `seconds`. The members also agree on graphs. After a failure only abort()
     * and the exit may follow. */
    bool (*connect)(Device *device, Group *group, double seconds, Error *error);
    /* Why a connected device that was asked for graphs runs without, or NULL. */
    const char *(*graph_obstacle)(const Device *device);
    /* Collective. Times the all-reduce of a step over a buffer of `bytes`. */
    bool (*time_all_reduce)(Device *device, int64_t bytes, double *seconds, Error *error);
    int64_t (*free_bytes)(Device *device);

    /* Collective; once, after connect(). Takes the device's working memory. */
    void (*prepare)(Device *device, const Geometry *geometry);
    void *(*allocate)(Device *device, int64_t bytes); /* zeroed; aligned to 256 */
    /* Both are done with the host memory when they return. Not inside a step. */
    void (*upload)(Device *device, void *to, const void *from, int64_t bytes);
    void (*download)(Device *device, void *to, const void *from, int64_t bytes);
    /* All zeros. The CPU keeps weights as `stored_type`, a GPU as its activation type. */
    Matrix *(*matrix_create)(Device *device, int64_t rows, int64_t columns, NumberType stored_type);
    /* All zeros, a byte each on any device; done with `scales` when it returns. It may stand for
     * any matrix but the embedding table, the output head and a router. */
    Matrix *(*matrix_create_fp8)(Device *device, int64_t rows, int64_t columns,
                                 const Fp8Scales *scales);
    /* Fills from (first_row, 0), converting, and is done with the slice when it returns. A slice
     * of TYPE_FLOAT8 is for an FP8 matrix only, and is copied. There, a value of any other type is
     * divided by its tile's scale in float32, and then narrowed. */
    void (*matrix_write)(Device *device, Matrix *matrix, int64_t first_row,
                         const WeightSlice *slice);
    bool (*synchronize)(Device *device, Error *error);

    /* Collective. Starts a step and is done with `step` when it returns. At most STEPS_IN_FLIGHT
     * may be unawaited. */
    void (*submit)(Device *device, const Step *step, ForwardPass *pass, void *context);
    /* Waits for the oldest unawaited step. Member 0 gets its results, which last until the next
     * submit(). */
    bool (*wait)(Device *device, StepResults *results, Error *error);

    /* The operations of a ForwardPass. Each covers all of the step's tokens. */

    /* Collective. residual = the token's row in the shards' `table`; then the norm. */
    void (*embed_norm)(Device *device, const DeviceStep *step, const Matrix *table,
                       const ResidualNorm *stream);
    /* output = input * weights' */
    void (*linear)(Device *device, const DeviceStep *step, const void *input, const Matrix *weights,
                   void *output);
    /* Adds the bias, norms and turns q and k, stores k and v in the cache, and leaves q in qkv. */
    void (*rope_store)(Device *device, const DeviceStep *step, const Attention *attention);
    /* Causal, over the cache. `output` is [tokens, query_heads * head_size]. */
    void (*attend)(Device *device, const DeviceStep *step, const Attention *attention,
                   void *output);
    /* output = gate function(input * gate') .* (input * up'), where `weights` is mlp_size rows of
     * gate and then mlp_size rows of up. `bias` is laid out likewise, or NULL. */
    void (*gated_linear)(Device *device, const DeviceStep *step, const void *input,
                         const Matrix *weights, const float *bias, void *output);
    /* Collective. residual += the shards' sum of input * weights', plus `bias` once unless NULL;
     * then the norm. */
    void (*linear_add_norm)(Device *device, const DeviceStep *step, const void *input,
                            const Matrix *weights, const float *bias, const ResidualNorm *stream);
    /* Collective. residual += the shards' sum of the experts' addends for `normed`; then the norm,
     * which replaces it. */
    void (*experts_add_norm)(Device *device, const DeviceStep *step, const Experts *experts,
                             const ResidualNorm *stream);
    /* Collective. Float32 logits of the targets' rows of `normed`, a bounded chunk at a time; from
     * them the step's results, and on every shard the drawn tokens in their slots. */
    void (*select)(Device *device, const DeviceStep *step, const void *normed, const Matrix *head);
} Backend;

const Backend *cpu_backend(void);
const Backend *cuda_backend(void); /* NULL in a build without CUDA */

/* The device memory that prepare() takes. Every build has both, so that any can plan a GPU job. */
int64_t cpu_working_bytes(const Geometry *geometry);
int64_t cuda_working_bytes(const Geometry *geometry);

/* The CUDA back end's supports(), also in every build. */
bool cuda_supports(const Geometry *geometry, Error *error);

#endif
