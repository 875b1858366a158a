/* A model is a list of sublayers. Each reads the RMS norm of the residual stream and adds to the
 * stream; the first, the embedding, only writes it, and the last, the output head, only reads.
 *
 * A kind of sublayer is one file of this folder, which fills in a SublayerType. Checking a
 * checkpoint, slicing it, planning memory and estimating time all go by that, and know no kind. */
#ifndef LLMBATCH_MODEL_SUBLAYERS_SUBLAYER_H
#define LLMBATCH_MODEL_SUBLAYERS_SUBLAYER_H

#include "llmbatch/backend/backend.h"
#include "llmbatch/model/checkpoint.h"
#include "llmbatch/model/shard.h"

typedef struct SublayerType SublayerType;

/* Each kind numbers its weights and its tensors' axes, after those that all kinds have. */
enum { INPUT_NORM, ADDEND_NORM, SUM_NORM, RESIDUAL_SCALE, FIRST_OWN_WEIGHT, MAX_WEIGHTS = 20 };
enum { NO_AXIS, HIDDEN_AXIS, FIRST_OWN_AXIS, MAX_AXES = 8 };
enum { MAX_WEIGHT_PARTS = 4, MAX_SCRATCH_ARRAYS = 3, NO_LAYER = -1 };
/* The scratch arrays that a branch takes, beside its kind's. */
enum { BRANCH_INPUT = 1, BRANCH_ADDEND = 2 };

/* Rotary position embedding. */
struct Rope {
    int32_t rotary_size;
    float scale;
    int32_t max_length;  /* that it is good for */
    float frequencies[]; /* [rotary_size / 2] */
};

/* How a weight's tensors depart from [rows, columns], with one part after another. */
typedef struct {
    bool has_alternating_parts; /* row by row */
    bool is_transposed;
    bool is_mxfp4; /* and stays so on a device */
} TensorFormat;

/* As a family describes it. */
struct Sublayer {
    const SublayerType *type;
    int32_t layer;       /* in its tensors' names */
    SublayerShape shape; /* in the whole model's sizes; unused by the embedding and the head */
    const Rope *rope;    /* or NULL */
    /* One of two neighbours that read the same residual, as ResidualNorm has it. */
    bool is_branch;
    float input_gain; /* multiplies the weights of its INPUT_NORM */
    /* The tensors of each weight, or NULLs where the model lacks the weight. Parts with one name
     * are stacked in one tensor. A `#` stands for an expert's number; without it, the tensor has
     * an axis for the experts. The strings are static. */
    const char *names[MAX_WEIGHTS][MAX_WEIGHT_PARTS];
    /* The parts that share a tensor take turns in it, head by head. */
    bool is_interleaved[MAX_WEIGHTS];
    bool is_fp8[MAX_WEIGHTS];
    TensorFormat formats[MAX_WEIGHTS];
};

/* A shard's stretch of an axis of `size`, and the room that it gets on the device. */
typedef struct {
    int64_t size, start, count, padded;
} Extent;

/* What one shard holds of a sublayer. */
typedef struct {
    SublayerShape shape;
    Extent axes[MAX_AXES];
    Extent experts;                             /* the copies of a weight that is_per_expert */
    int64_t scratch_widths[MAX_SCRATCH_ARRAYS]; /* the activations a token that it needs in each */
    int32_t interleaved_heads; /* of the whole model, by which a tensor is_interleaved */
    StatePool pool;
    int64_t state_values; /* in a block; or for STATE_PER_ROW, floats in a row */
    bool is_state_fp8;    /* and not of the activation type */
} SublayerSlice;

/* A device keeps all but a matrix as float32. */
typedef enum {
    WEIGHT_MATRIX,
    WEIGHT_VECTOR,
    WEIGHT_NORM,
    WEIGHT_PLAIN_NORM, /* even where the model's norms_add_one */
    WEIGHT_FILTERS,    /* of a convolution by channel, stored as [rows, 1, columns] */
} WeightForm;

typedef struct {
    const char *name; /* as Llama and most families have it */
    int rows, columns;
} WeightPart;

/* What an operation reads: a checkpoint's tensors, stacked by rows. */
typedef struct {
    WeightForm form;
    WeightPart parts[MAX_WEIGHT_PARTS];
    MatrixUse use;
    bool is_optional; /* there only after sublayer_enable() */
    bool is_per_expert;
    bool is_never_fp8;    /* though its use allows it */
    bool has_head_prefix; /* in place of the body's */
} WeightKind;

/* The work that the sizes of its matrices do not tell, in a step of some tokens. */
typedef struct {
    double pair_flops;     /* for each token that a token attends to */
    double pair_values;    /* read of the KV cache for each; one in FP8 counts as half */
    double absorbed_flops; /* for each in decoding, where that may outlast the read */
    double chosen_experts; /* by a token */
    double busy_experts;   /* in the step */
    double copied_bytes;
} SublayerCost;

/* One of the two, or neither where the model lacks the weight. */
typedef struct {
    const Matrix *matrix;
    const float *vector;
} Weight;

/* A shard of a sublayer on its device. */
typedef struct {
    const Sublayer *described;
    SublayerShape shape;
    Weight weights[MAX_WEIGHTS];
    const float *rope_frequencies;
    void *state;
    int32_t block_table;
    int64_t block_stride; /* of `state`, in its values */
} LoadedSublayer;

/* What the sublayers of one forward pass share. */
typedef struct {
    const Backend *backend;
    Device *device;
    const DeviceStep *step;
    const ModelConfig *config;
    NumberType activation_type;
    int32_t cache_blocks;
    void *scratch[MAX_SCRATCH_ARRAYS];
    /* `normed` is a sublayer's input. The norm after its addition is the next one's INPUT_NORM,
     * since the two are fused. */
    ResidualNorm stream;
} Pass;

struct SublayerType {
    WeightKind weights[MAX_WEIGHTS];
    /* Completes a slice that has the common axes and the whole shape. */
    void (*slice)(const ModelConfig *config, Shard shard, SublayerSlice *slice);
    void (*forward)(const LoadedSublayer *sublayer, const Pass *pass);

    /* The rest may be NULL. */
    /* Says why not, if one of `count` shards would be left with nothing. */
    bool (*can_be_split)(const ModelConfig *config, const Sublayer *sublayer, int32_t count,
                         Error *error);
    SublayerCost (*cost)(const ModelConfig *config, const Sublayer *sublayer, double tokens);
    /* For a kind that tools save in several ways: takes the names that the checkpoint has. */
    void (*learn_names)(const ModelConfig *config, const Checkpoint *checkpoint,
                        Sublayer *sublayer);
};

/* Outside any layer, with the usual names of the weights that are not optional. */
Sublayer sublayer_create(const SublayerType *type);

/* Gives it a weight under the usual names, or under one name for all its parts. */
void sublayer_enable(Sublayer *sublayer, int weight);
void sublayer_name(Sublayer *sublayer, int weight, const char *name);

static inline bool sublayer_has(const Sublayer *sublayer, int weight) {
    return sublayer->names[weight][0] != NULL;
}

/* The caller frees it. */
char *sublayer_tensor_name(const ModelConfig *config, const Sublayer *sublayer, int weight,
                           int part, int32_t expert);

SublayerSlice sublayer_slice(const ModelConfig *config, const Sublayer *sublayer, Shard shard);

#define WHOLE_MODEL ((Shard){0, 1})

/* For the kinds' slice functions: */

Extent extent_whole(int64_t size);

/* `size` things dealt out evenly; the earlier shards get the remainder. */
Extent extent_dealt(int64_t size, Shard shard);

/* The same in the values of things that are each `unit` wide. */
Extent extent_times(Extent extent, int64_t unit);

/* The columns of an MLP or an expert, padded for the tensor cores. */
Extent extent_of_mlp(const ModelConfig *config, int64_t width, Shard shard);

/* The same, dealt in runs of `unit` and padded to `alignment`. */
Extent extent_in_runs(int64_t width, int64_t unit, int64_t alignment, Shard shard);

#endif
