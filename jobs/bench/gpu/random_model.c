#include "random_model.h"

#include <stdio.h>

#include "llmbatch/backend/delta_state.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/thread.h"
#include "random_data.h"

enum { MAX_LAYERS = 32, HEAD = 128, HEADS = 32 };

static const DeltaNetShape delta_net_shape = {16, 48, 128, 128, .conv_taps = 4};

typedef struct {
    Matrix *qkv, *out, *gate_up, *down, *router;
    Attention attention;
    Matrix *qkvz, *gates; /* in place of qkv */
    DeltaNet delta_net;
} Layer;

struct RandomModel {
    const Shape *shape;
    StepLimits limits;
    Gpu gpu;
    Matrix *table;
    Layer layers[MAX_LAYERS];
    ResidualNorm stream;
    void *projected, *gates, *attended, *gated;
    const float *expert_bias; /* serves for all three, or NULL */
    Operation chosen;
};

static bool is_of_delta_net(Operation operation) {
    return operation >= DELTA_INPUTS && operation <= DELTA_RULE;
}

static bool layer_has(const Layer *layer, Operation operation) {
    return layer->qkvz ? operation > ATTEND : !is_of_delta_net(operation);
}

bool shape_has_operation(const Shape *shape, Operation operation) {
    if (is_of_delta_net(operation)) {
        return shape->is_hybrid;
    }
    return shape->experts ? operation != GATED && operation != DOWN : operation != EXPERTS;
}

static AttentionShape attention_shape(const Shape *shape, int64_t layer) {
    const Alternation *kinds = shape->alternation;
    if (kinds) {
        return (layer + 1) % kinds->period == 0 ? kinds->global : kinds->local;
    }
    if (shape->is_hybrid) {
        return (AttentionShape){24, shape->kv_heads,          256,
                                64, .score_scale = 1.0F / 16, .has_output_gate = true};
    }
    return (AttentionShape){HEADS,
                            shape->kv_heads,
                            HEAD,
                            HEAD,
                            .score_scale = 1 / sqrtf(HEAD),
                            .has_fp8_cache = shape->has_fp8_cache};
}

static MoeShape moe_shape(const Shape *shape) {
    return (MoeShape){{shape->mlp, shape->is_gpt_oss ? GATE_CLAMPED : GATE_SILU},
                      shape->experts,
                      shape->experts_per_token,
                      .renormalises = true,
                      .is_mxfp4 = shape->is_gpt_oss};
}

static void run_layer(const RandomModel *model, const DeviceStep *step, const Layer *layer,
                      Operation operation) {
    const Backend *backend = model->gpu.backend;
    Device *device = model->gpu.device;
    const ResidualNorm *stream = &model->stream;
    const Moe moe = {moe_shape(model->shape),
                     layer->router,
                     layer->gate_up,
                     .down = layer->down,
                     .router_bias = model->expert_bias,
                     .gate_up_bias = model->expert_bias,
                     .down_bias = model->expert_bias};
    const GatedLinear gated = {moe.shape.expert, layer->gate_up, NULL};
    switch (operation) {
    case LINEAR:
        backend->linear(device, step, stream->normed, layer->qkv, layer->attention.qkv);
        break;
    case ROPE:
        backend->rope_store(device, step, &layer->attention);
        break;
    case ATTEND:
        backend->attend(device, step, &layer->attention, model->attended);
        break;
    case DELTA_INPUTS:
        backend->linear(device, step, stream->normed, layer->qkvz, model->projected);
        break;
    case DELTA_GATES:
        backend->linear(device, step, stream->normed, layer->gates, model->gates);
        break;
    case DELTA_RULE:
        backend->delta_rule(device, step, &layer->delta_net, model->attended);
        break;
    case OUT:
        backend->linear_add_norm(device, step, model->attended, layer->out, NULL, stream);
        break;
    case GATED:
        backend->gated_linear(device, step, stream->normed, &gated, model->gated);
        break;
    case EXPERTS:
        backend->moe_add_norm(device, step, &moe, stream);
        break;
    default:
        backend->linear_add_norm(device, step, model->gated, layer->down, NULL, stream);
    }
}

static void forward(void *context, const DeviceStep *step) {
    const RandomModel *model = context;
    bool is_whole = model->chosen == WHOLE;
    if (is_whole) {
        model->gpu.backend->embed_norm(model->gpu.device, step, model->table, 1, &model->stream);
    }
    for (int layer = 0; layer < model->shape->layers; layer++) {
        for (Operation operation = LINEAR; operation < SELECT; operation++) {
            bool is_chosen = is_whole ? shape_has_operation(model->shape, operation)
                                      : operation == model->chosen;
            if (is_chosen && layer_has(&model->layers[layer], operation)) {
                run_layer(model, step, &model->layers[layer], operation);
            }
        }
    }
    if (is_whole || model->chosen == SELECT) {
        model->gpu.backend->select(model->gpu.device, step, model->stream.normed, model->table);
    }
}

static Matrix *weights_of(const RandomModel *model, MatrixUse use, uint64_t key, int64_t rows,
                          int64_t columns, int32_t fp8_side) {
    bool is_packed =
        model->shape->is_gpt_oss && (use == USE_EXPERT_GATE_UP || use == USE_EXPERT_DOWN);
    MatrixSpec spec = {
        rows, columns, use, TYPE_BFLOAT16, .is_mxfp4 = is_packed, .experts = model->shape->experts};
    return random_matrix(model->gpu, spec, fp8_side, key);
}

static const float *powers_of(const RandomModel *model, float base, int64_t count) {
    float *values = NEW_ARRAY(float, count);
    for (int64_t i = 0; i < count; i++) {
        values[i] = powf(base, (float)i);
    }
    void *memory = model->gpu.backend->allocate(model->gpu.device, count * 4);
    model->gpu.backend->upload(model->gpu.device, memory, values, count * 4);
    free(values);
    return memory;
}

static void build_delta_net(const RandomModel *model, Layer *layer, uint64_t key) {
    const DeltaNetShape *shape = &delta_net_shape;
    const int64_t hidden = model->shape->hidden;
    layer->qkvz = weights_of(model, USE_LINEAR, key, delta_net_input_width(shape), hidden, 0);
    layer->gates = weights_of(model, USE_LINEAR, ~key, 2 * delta_net_gate_width(shape), hidden, 0);
    layer->delta_net =
        (DeltaNet){.shape = *shape,
                   .qkvz = model->projected,
                   .gates = model->gates,
                   .conv = powers_of(model, -1, delta_net_channels(shape) * shape->conv_taps),
                   .log_decay_rates = powers_of(model, -1.03F, shape->value_heads),
                   .step_bias = powers_of(model, -1, shape->value_heads),
                   .norm_weight = powers_of(model, 1, shape->value_size),
                   .epsilon = 1e-6F,
                   .state = model->gpu.backend->allocate(
                       model->gpu.device, model->limits.slots * delta_net_state_room(shape) * 4),
                   .block_stride = delta_net_state_room(shape)};
}

static void build(RandomModel *model) {
    void *(*take)(Device *, int64_t) = model->gpu.backend->allocate;
    Device *device = model->gpu.device;
    const Shape *shape = model->shape;
    const int64_t tokens = model->limits.max_tokens;
    const int32_t blocks = model->limits.max_blocks;
    const int64_t hidden = shape->hidden;
    const int64_t mlp = shape->mlp;
    const AttentionShape widest = attention_shape(shape, shape->layers - 1);
    const int64_t copies = MAX(shape->experts, 1);
    const int32_t side = shape->fp8_side;
    uint64_t key = 0;
    model->table = weights_of(model, USE_HEAD, key++, shape->vocab, hidden, 0);
    model->stream =
        (ResidualNorm){take(device, tokens * hidden * 4), take(device, tokens * hidden * 2),
                       powers_of(model, 1, hidden), .epsilon = 1e-5F};
    model->projected = take(
        device,
        tokens * MAX(attention_qkv_width(&widest), delta_net_input_width(&delta_net_shape)) * 2);
    model->gates = take(device, delta_net_gate_width(&delta_net_shape) * 2 * tokens * 2);
    model->attended = take(device, tokens * attention_output_width(&widest) * 2);
    model->gated = take(device, tokens * mlp * 2);
    Attention attention = {.qkv = model->projected,
                           .cache_blocks = blocks,
                           .rope_frequencies = powers_of(model, 0.81F, widest.head_size / 2),
                           .rope_scale = 1};
    if (shape->is_gpt_oss) {
        attention.sinks = powers_of(model, 1, widest.query_heads);
        model->expert_bias = take(device, copies * 2 * mlp * 4);
    }
    for (Layer *layer = model->layers; layer < model->layers + shape->layers; layer++) {
        attention.shape = attention_shape(shape, layer - model->layers);
        const int64_t qkv = attention_qkv_width(&attention.shape);
        const int64_t attended = attention_output_width(&attention.shape);
        if (shape->is_hybrid && (layer - model->layers) % 4 < 3) {
            build_delta_net(model, layer, key++);
        } else {
            layer->attention = attention;
            layer->attention.kv_cache =
                take(device, blocks * attention_block_values(&attention.shape) *
                                 (shape->has_fp8_cache ? 1 : 2));
            layer->qkv = weights_of(model, USE_LINEAR, key++, qkv, hidden, side);
        }
        layer->out = weights_of(model, USE_ADDEND, key++, hidden, attended, side);
        layer->gate_up = weights_of(model, shape->experts ? USE_EXPERT_GATE_UP : USE_GATED, key++,
                                    copies * 2 * mlp, hidden, side);
        layer->down = weights_of(model, shape->experts ? USE_EXPERT_DOWN : USE_ADDEND, key++,
                                 copies * hidden, mlp, side);
        layer->router =
            shape->experts ? weights_of(model, USE_ROUTER, key++, copies, hidden, 0) : NULL;
    }
}

static Blueprint blueprint_of(const Shape *shape, const StepLimits *limits) {
    SublayerShape heads = {SUBLAYER_ATTENTION, .attention = attention_shape(shape, 0)};
    SublayerShape other =
        shape->is_hybrid ? (SublayerShape){SUBLAYER_DELTA_NET, .delta_net = delta_net_shape}
                         : (SublayerShape){SUBLAYER_ATTENTION,
                                           .attention = attention_shape(shape, shape->layers - 1)};
    SublayerShape mlp = shape->experts
                            ? (SublayerShape){SUBLAYER_MOE, .moe = moe_shape(shape)}
                            : (SublayerShape){SUBLAYER_MLP, .mlp = moe_shape(shape).expert};
    if (shape->fp8_side) {
        heads.fp8_columns = MAX(shape->hidden, HEADS * HEAD);
        mlp.fp8_columns = MAX(shape->hidden, shape->mlp);
    }
    return (Blueprint){.hidden_size = shape->hidden,
                       .shapes = {heads, mlp, other},
                       .shape_count = shape->is_hybrid || shape->alternation ? 3 : 2,
                       .head = {.vocab_size = shape->vocab, .vocab_stride = shape->vocab},
                       .report.top_count = 64,
                       .limits = *limits};
}

RandomModel *random_model_create(const Shape *shape, const StepLimits *limits) {
    const double start = clock_seconds();
    RandomModel *model = NEW(RandomModel);
    model->shape = shape;
    model->limits = *limits;
    model->gpu = gpu_open(blueprint_of(shape, limits), false);
    const double opened = clock_seconds();
    build(model);
    printf("Opened and prepared in %.2f s; made the weights and probed their GEMMs in %.2f s\n",
           opened - start, clock_seconds() - opened);
    return model;
}

void random_model_free(RandomModel *model) {
    model->gpu.backend->close(model->gpu.device);
    free(model);
}

void random_model_run(RandomModel *model, const Step *step, Operation operation) {
    model->chosen = operation;
    gpu_run_step(model->gpu, step, forward, model);
}

double random_model_time(RandomModel *model, const Step *step, Operation operation,
                         double seconds) {
    model->chosen = operation;
    return gpu_time_steps(model->gpu, step, forward, model, seconds);
}
