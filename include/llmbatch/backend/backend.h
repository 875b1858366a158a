/* The seam between the one forward pass and a device. src/cpu and cuda/ each fill in a Backend.
 *
 * Threads. A Device is opened, used and closed by one thread, its worker. A process may hold many,
 * also on one GPU. Only abort() may come from another thread.
 *
 * Errors. A call without an Error reports nothing: the first failure sticks, later calls do
 * nothing, and synchronize() or wait() returns it.
 *
 * Memory. The device owns all that it allocates and every Matrix, until close(). All of it
 * is taken before the first step; inside a step nothing allocates, waits or reads back.
 *
 * Batch invariance. A token's bits depend on its own row alone: not on the other rows, its place in
 * the step, where its row was cut into spans, which blocks it was given, the StepLimits, or the
 * number of threads. Shards are summed in a fixed order. Cache entries past a row's end may hold
 * anything, NaN included, and a NaN in one token must not reach an earlier one.
 *
 * Collective calls are made by every member of the group given to connect(), in the same order. */
#ifndef LLMBATCH_BACKEND_BACKEND_H
#define LLMBATCH_BACKEND_BACKEND_H

#include "llmbatch/backend/blueprint.h"
#include "llmbatch/base/error.h"
#include "llmbatch/base/number_type.h"
#include "llmbatch/cluster/device_info.h"
#include "llmbatch/cluster/group.h"

typedef struct Device Device;
typedef struct DeviceStep DeviceStep; /* a Step as the device's kernels read it */
typedef struct Matrix Matrix;         /* weights [rows, columns], in the back end's own format */

typedef struct {
    int32_t ordinal;
    int32_t threads;            /* host threads that it may keep busy, the worker included */
    NumberType activation_type; /* float32 on the CPU; bfloat16 or float16 on a GPU */
    bool use_graphs;
    /* Unless 0, each run of that many shards has a node, and may add up there before the sum
     * crosses the network. It changes no bit, and is the same on all shards. */
    int32_t node_shards;
} DeviceOptions;

/* A rectangle of a checkpoint's tensor of `row_stride` columns, perhaps unaligned. With `data`
 * NULL, its element (r, c) is random_weight(random_key, random_start + r * row_stride + c).
 *
 * For an MXFP4 matrix it is whole blocks, `data` has their codes, and `type` means nothing. */
typedef struct {
    const void *data;
    NumberType type;
    int64_t rows, columns, row_stride;
    uint64_t random_key, random_start;
    const uint8_t *exponents; /* of MXFP4 blocks */
} WeightSlice;

/* The one that starts at (row, column). */
PORTABLE Mxfp4Block weight_slice_block(const WeightSlice *slice, int64_t row, int64_t column) {
    int64_t index = (row * slice->row_stride + column) / MXFP4_BLOCK;
    if (!slice->data) {
        return mxfp4_random_block(slice->random_key,
                                  slice->random_start / MXFP4_BLOCK + (uint64_t)index);
    }
    Mxfp4Block block;
    memcpy(block.codes, (const char *)slice->data + index * MXFP4_CODE_BYTES, sizeof block.codes);
    block.exponent = slice->exponents[index];
    return block;
}

/* The scales of an FP8 matrix: one for each tile of a regular grid that starts at its corner. The
 * weight at (r, c) is the float32 product of its byte's value and its tile's scale.
 *
 * A tile is either one whole row or a part of a checkpoint's block. Where a shard cuts through
 * blocks, the tiles are smaller and repeat a scale, so no weight is ever rounded again. With blocks
 * of 128 and heads of 64 or more, both sides are multiples of FP8_ALIGNMENT.
 *
 * A GEMM may multiply its input by those weights, as the CPU does, or use FP8 tensor cores. It
 * then rounds each token's input to FP8 after dividing it by input_scale, or where that is 0 by
 * the greatest magnitude over FLOAT8_MAX, of that token's whole row or of each tile's width of it.
 * Which of these a device does must not depend on the step. */
typedef struct {
    int64_t tile_rows, tile_columns;
    const float *scales; /* [divide_up(rows, tile_rows), divide_up(columns, tile_columns)] */
    float input_scale;
} Fp8Scales;

/* What a checkpoint asks of that rounding. */
typedef struct {
    bool is_forbidden; /* as in a weight-only scheme */
    float limit;       /* unless 0, it stands for any greater magnitude, so such values saturate */
} InputRounding;

/* The one operation that may read a matrix. Knowing it, a back end can choose the matrix's GEMM and
 * prove it batch-invariant before any step runs. */
typedef enum {
    USE_EMBEDDING,     /* embed_norm() */
    USE_HEAD,          /* select(), and embed_norm() where the two are tied */
    USE_LINEAR,        /* linear() */
    USE_GATED,         /* gated_linear() */
    USE_ADDEND,        /* linear_add_norm(), without an addend_weight */
    USE_NORMED_ADDEND, /* linear_add_norm(), with one */
    USE_ROUTER,        /* moe_add_norm(), like the next two */
    USE_EXPERT_GATE_UP,
    USE_EXPERT_DOWN,
    USE_LATENT_UP, /* latent_attend(); never FP8 */
} MatrixUse;

typedef struct {
    int64_t rows, columns;
    MatrixUse use;
    /* The CPU keeps weights as this type, and a GPU as its activation type. Both keep TYPE_FLOAT8,
     * which is for any use but an embedding, a head and a router. */
    NumberType type;
    Fp8Scales scales; /* of TYPE_FLOAT8, like the next */
    InputRounding input_rounding;
    /* In place of `type`, for experts. Both keep it packed. Columns are whole blocks. */
    bool is_mxfp4;
    int32_t experts; /* that share its rows, with is_mxfp4 */
} MatrixSpec;

/* In the structs below, pointers lead to device memory. Small weights are float32. */

/* The residual stream, and the RMS norm of it that the next GEMM reads. */
typedef struct {
    float *residual;          /* [tokens, hidden_size] */
    void *normed;             /* [tokens, hidden_size], activation type */
    const float *norm_weight; /* NULL: `normed` is the residual itself */
    float epsilon;
    /* Unless NULL, what is added to the residual, with all shards and the bias in it, first gets
     * an RMS norm of its own with these weights. embed_norm() ignores it. */
    const float *addend_weight;
    /* The rest needs an addend_weight, and each may be NULL. */
    const float *residual_scale; /* [1]; multiplies the residual after the addition */
    /* For two sublayers that read the same residual. The first, without a sum_weight, leaves its
     * normed addend here and the residual as it was. The second adds that to its own normed addend,
     * and the residual gets the RMS norm of their sum. */
    void *branch; /* [tokens, hidden_size], activation type */
    const float *sum_weight;
    /* Lets each shard keep only its own rows of `residual` and `branch` up to date. Once they
     * may, they must until the step ends. `residual` and `normed` then need room for a number of
     * rows that the shards divide. */
    bool may_divide_rows;
} ResidualNorm;

/* Each `shape` below is one of the Blueprint's. */

typedef struct {
    AttentionShape shape;
    void *qkv; /* [tokens, attention_qkv_width()], activation type */
    /* [cache_blocks, attention_block_stride()], activation type or FP8; the order within a block
     * is the back end's. Other layers may have the same array, so any bits may lie where a row has
     * not yet written. */
    void *kv_cache;
    int32_t cache_blocks;
    int32_t block_table; /* its column of Step.blocks */
    const float *bias;   /* over a whole row of qkv, or NULL */
    /* RMS norm weights, or both NULL: [head_size], or across_heads, those of the shard's heads. */
    const float *query_norm, *key_norm;
    float epsilon;
    /* [rotary_size / 2]. Element i rotates with element i + rotary_size / 2 by the float32 product
     * of position and frequency, and both are multiplied by rope_scale. */
    const float *rope_frequencies;
    float rope_scale;
    int64_t block_gap; /* values between its blocks in kv_cache, which are other layers' */
    /* [query_heads], or NULL. A head's sink joins its softmax as one more score, which is neither
     * scaled nor capped, and has no value. */
    const float *sinks;
} Attention;

/* In values, from one of the layer's blocks to the next. */
PORTABLE int64_t attention_block_stride(const Attention *attention) {
    return attention_block_values(&attention->shape) + attention->block_gap;
}

/* Multi-head latent attention (MLA). The cache holds a token's normed latent and one rotary key,
 * whole on every shard. A head's key is its part of up * latent and then that rotary key, and its
 * value is its other part. A back end may multiply queries and outputs by `up` instead. */
typedef struct {
    LatentShape shape;
    const void *compressed; /* [tokens, latent_compressed_width()], activation type */
    void *query_latents;    /* [tokens, query_rank], activation type */
    void *queries;          /* [tokens, latent_query_width()], activation type */
    const float *query_norm, *latent_norm; /* [query_rank] and [latent_size] */
    float epsilon;
    const Matrix *up; /* for each head in turn: key_size rows, then value_size */
    void *cache;      /* [cache_blocks, BLOCK_TOKENS, latent_entry_values()], activation type */
    int32_t cache_blocks;
    int32_t block_table;           /* its column of Step.blocks */
    const float *rope_frequencies; /* [rotary_size / 2]; these two are as in Attention */
    float rope_scale;
} LatentAttention;

/* Gated DeltaNet. q, k and v pass through a causal convolution by channel, and SiLU. Each head of q
 * and k is divided by sqrt(its sum of squares + 1e-6), and q also by sqrt(key_size). A value head
 * has a matrix S, which starts at zero. With its key head's q and k, each token does:
 *
 *     S *= exp(-exp(log_decay_rate) * softplus(a + step_bias))
 *     S += k * (sigmoid(b) * (v - S' * k))'
 *     output = RMS norm(S' * q) .* SiLU(z) */
typedef struct {
    DeltaNetShape shape;
    const void *qkvz;  /* [tokens, delta_net_input_width()], activation type */
    const void *gates; /* [tokens, 2, delta_net_gate_width()], activation type: b, then a */
    const float *conv; /* [delta_net_channels(), conv_taps]; the last tap is the token's own */
    const float *log_decay_rates, *step_bias; /* [value_heads] */
    const float *norm_weight;                 /* [value_size] */
    float epsilon;
    /* The state whose first block is b has delta_net_state_room() floats from state + b *
     * block_stride, in the back end's order. A span that starts at position 0 ignores what is
     * there. */
    float *state;
    int64_t block_stride;
} DeltaNet;

/* The first half of a gated MLP. */
typedef struct {
    MlpShape shape;
    const Matrix *gate_up; /* `width` rows of gate, then as many of up */
    const float *bias;     /* in the same order, or NULL */
} GatedLinear;

/* A mixture of gated MLPs. Every shard has its columns of every expert, so its work does not depend
 * on the routing; or it has some experts whole, and leaves the others out of its addend. Either
 * way, no token leaves its device.
 *
 * A token's router logits are normed * router', kept in float32. Its experts are those with the
 * experts_per_token greatest, ties by lower index, and all shards must get the same bits for them.
 * An expert's routing weight is the softmax of its logit. The shard's addend is the float32 sum, by
 * ascending index, of each chosen expert's routing weight times
 * down * (gate function(gate * normed) .* (up * normed)). A shared expert is added last, with the
 * weight sigmoid(normed * shared_router'), or 1 without that matrix.
 *
 * A SigmoidRouter ranks the experts by score + correction_bias instead, and only those of the
 * groups_per_token groups whose best two have the greatest sum, ties again by lower index. A
 * routing weight is the score alone, over the chosen scores' sum + 1e-20 if it renormalises, times
 * `scale`.
 *
 * No expert has a capacity: a step has exactly tokens * experts_per_token pairs, which bounds
 * every buffer and launch. A token whose logits are NaN takes any experts and gets NaN. */
typedef struct {
    MoeShape shape;
    const Matrix *router; /* [expert_count, hidden_size], whole on every shard */
    /* For each held expert in turn: `width` rows of gate, then as many of up. */
    const Matrix *gate_up;
    /* For each held expert in turn: hidden_size rows, padded to EXPERT_ROW_ALIGNMENT. */
    const Matrix *down;
    /* With a shared_width; their uses are those of the three above. The first may be NULL. */
    const Matrix *shared_router, *shared_gate_up, *shared_down;
    const void *expert_input;   /* unless NULL, the experts read it, and only the router `normed` */
    const float *expert_scales; /* [expert_count], which multiply the routing weights; or NULL */
    const float *correction_bias; /* [expert_count], of a SigmoidRouter */
    /* All or none. Each is added to its matrix's products, and has a value for each of its rows. */
    const float *router_bias, *gate_up_bias, *down_bias;
} Moe;

/* Copies between one array of the KV cache and its swap space. */
typedef struct {
    void *cache;         /* from allocate() */
    void *swap;          /* from allocate_swap() */
    int64_t block_bytes; /* a multiple of 256 */
    const BlockMove *moves;
    int32_t count;
    bool is_inward; /* into the cache */
} BlockSwap;

/* Enqueues the operations of a step. It may be recorded once and replayed for later steps, so what
 * it enqueues must depend on nothing but `context`, which is the same at every call. */
typedef void ForwardPass(void *context, const DeviceStep *step);

typedef struct {
    const char *name; /* as --device spells it */

    /* The devices that this process sees, without opening a context on any; the caller frees the
     * list. No driver or no device is an empty list; a driver too old for the build, an error. */
    bool (*list_devices)(DeviceInfo **devices, int32_t *count, Error *error);
    /* Whether the kernels take these shapes. Needs no device. */
    bool (*supports)(const Blueprint *blueprint, Error *error);

    Device *(*open)(const DeviceOptions *options, Error *error);
    void (*close)(Device *device); /* collective once connected; accepts NULL */
    /* Releases peers that wait for this device. Only the process's exit may follow. */
    void (*abort)(Device *device);

    /* Collective. Joins the group, which outlives the device, and checks one all-reduce, all
     * within `seconds`. The members also agree on graphs. After a failure only abort()
     * and the exit may follow. */
    bool (*connect)(Device *device, Group *group, double seconds, Error *error);
    /* The same for the devices that have this one's shard of each stage, in the stages' order. It
     * comes after connect(), and is collective over the shards and the stages. */
    bool (*connect_stages)(Device *device, Group *stages, double seconds, Error *error);
    /* Why a connected device that was asked for graphs runs without, or NULL. */
    const char *(*graph_obstacle)(const Device *device);
    /* Collective. Times the all-reduce of a step over a buffer of `bytes`. */
    bool (*time_all_reduce)(Device *device, int64_t bytes, double *seconds, Error *error);
    int64_t (*free_bytes)(Device *device);

    /* Collective; once, after connect(). Takes the device's working memory. */
    void (*prepare)(Device *device, const Blueprint *blueprint);
    void *(*allocate)(Device *device, int64_t bytes); /* zeroed; aligned to 256 */
    /* Host memory that only swap_blocks() reads or writes. */
    void *(*allocate_swap)(Device *device, int64_t bytes);
    /* Both are done with the host memory when they return. Not inside a step. */
    void (*upload)(Device *device, void *to, const void *from, int64_t bytes);
    void (*download)(Device *device, void *to, const void *from, int64_t bytes);
    /* All zeros; after prepare(), and done with `spec` when it returns. For a while it may borrow
     * as much memory as the input and the output of the matrix's GEMM take. */
    Matrix *(*matrix_create)(Device *device, const MatrixSpec *spec);
    /* Fills from (first_row, 0), converting, and is done with the slice when it returns. A slice
     * of TYPE_FLOAT8 is for an FP8 matrix only, and is copied. There, a value of any other type is
     * divided by its tile's scale in float32, and then narrowed. */
    void (*matrix_write)(Device *device, Matrix *matrix, int64_t first_row,
                         const WeightSlice *slice);
    /* So that no step waits for one to load while a collective is under way. It runs none. */
    void (*load_kernels)(Device *device, ForwardPass *pass, void *context);
    bool (*synchronize)(Device *device, Error *error);

    /* To the next stage after a step, and from the one before ahead of it. Each may wait until that
     * stage makes the matching call, and is collective over its own stage's shards. */
    void (*send_residual)(Device *device, float *residual, int64_t count);
    void (*receive_residual)(Device *device, float *residual, int64_t count);

    /* Copies after the steps submitted so far and before later ones, without waiting for any, and
     * is done with `swap` when it returns. */
    void (*swap_blocks)(Device *device, const BlockSwap *swap);
    /* Collective. Starts a step and is done with `step` when it returns. At most STEPS_IN_FLIGHT
     * may be unawaited. */
    void (*submit)(Device *device, const Step *step, ForwardPass *pass, void *context);
    /* Waits for the oldest unawaited step. Member 0 gets its results, which last until the next
     * submit(). */
    bool (*wait)(Device *device, StepResults *results, Error *error);

    /* The operations of a ForwardPass. Each covers all of the step's tokens. */

    /* Collective. residual = the token's row in the shards' `table`, times `scale` in float32; then
     * the norm. */
    void (*embed_norm)(Device *device, const DeviceStep *step, const Matrix *table, float scale,
                       const ResidualNorm *stream);
    /* Collective. Only the norm, of the residual as it is. */
    void (*norm)(Device *device, const DeviceStep *step, const ResidualNorm *stream);
    /* output = input * weights' */
    void (*linear)(Device *device, const DeviceStep *step, const void *input, const Matrix *weights,
                   void *output);
    /* Adds the bias, norms q and k and applies RoPE to them, stores k and v in the KV cache, and
     * leaves q in qkv. Collective with a norm across_heads. */
    void (*rope_store)(Device *device, const DeviceStep *step, const Attention *attention);
    /* Causal, over the KV cache. `output` is [tokens, attention_output_width()]. */
    void (*attend)(Device *device, const DeviceStep *step, const Attention *attention,
                   void *output);
    /* From `compressed`: norms both latents, applies RoPE to the key, fills query_latents, and
     * stores the rest in the cache. */
    void (*latent_store)(Device *device, const DeviceStep *step, const LatentAttention *layer);
    /* Applies RoPE to the queries, which it may overwrite, and attends causally over the cache.
     * `output` is [tokens, latent_output_width()]. */
    void (*latent_attend)(Device *device, const DeviceStep *step, const LatentAttention *layer,
                          void *output);
    /* Moves the rows' states on. `output` is [tokens, delta_net_output_width()]. A NaN may reach
     * the earlier tokens of its own block. */
    void (*delta_rule)(Device *device, const DeviceStep *step, const DeltaNet *layer, void *output);
    /* output = gate function(input * gate') .* (input * up') */
    void (*gated_linear)(Device *device, const DeviceStep *step, const void *input,
                         const GatedLinear *gated, void *output);
    /* Collective. residual += the shards' sum of input * weights', plus `bias` once unless NULL;
     * then the norm. */
    void (*linear_add_norm)(Device *device, const DeviceStep *step, const void *input,
                            const Matrix *weights, const float *bias, const ResidualNorm *stream);
    /* Collective. residual += the shards' sum of the experts' addends for `normed`; then the norm,
     * which replaces it. */
    void (*moe_add_norm)(Device *device, const DeviceStep *step, const Moe *moe,
                         const ResidualNorm *stream);
    /* Collective. Float32 logits of the targets' rows of `normed`, a bounded chunk at a time; from
     * them the step's results, and on every shard the drawn tokens in their slots. */
    void (*select)(Device *device, const DeviceStep *step, const void *normed, const Matrix *head);
} Backend;

const Backend *cpu_backend(void);
const Backend *cuda_backend(void); /* NULL in a build without CUDA */

/* The device memory that prepare() takes. Every build has both, so that any can plan a GPU job. */
int64_t cpu_working_bytes(const Blueprint *blueprint);
int64_t cuda_working_bytes(const Blueprint *blueprint);

/* The CUDA back end's supports(), also in every build. */
bool cuda_supports(const Blueprint *blueprint, Error *error);

#endif
