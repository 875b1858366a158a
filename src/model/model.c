#include "llmbatch/model/model.h"

#include "weights.h"

/* What passes between operations, with a row for each of a step's tokens. */
typedef enum { RESIDUAL, NORMED, QKV_ROWS, ATTENDED, GATED, ACTIVATION_COUNT } Activation;

typedef struct {
    Weight weights[ROLE_COUNT];
    Attention attention;
} Layer;

struct Model {
    const Backend *backend;
    Device *device;
    const ModelConfig *config;
    void *activations[ACTIVATION_COUNT];
    Weight weights[FIRST_LAYER_ROLE];
    Layer *layers;
};

static int64_t activation_bytes(const Geometry *geometry, NumberType type, Activation activation) {
    const int64_t head = geometry->head_size;
    const int64_t widths[ACTIVATION_COUNT] = {
        [RESIDUAL] = geometry->hidden_size,
        [NORMED] = geometry->hidden_size,
        [QKV_ROWS] = (geometry->query_heads + 2 * geometry->kv_heads) * head,
        [ATTENDED] = geometry->query_heads * head,
        [GATED] = geometry->mlp_size,
    };
    return geometry->max_tokens * widths[activation] *
           number_type_size(activation == RESIDUAL ? TYPE_FLOAT32 : type);
}

int64_t model_activation_bytes(const Geometry *geometry, NumberType type) {
    int64_t bytes = 0;
    for (Activation activation = 0; activation < ACTIVATION_COUNT; activation++) {
        bytes += activation_bytes(geometry, type, activation);
    }
    return bytes;
}

int64_t model_block_bytes(const ModelConfig *config, const ModelShard *shard, NumberType type) {
    return number_type_size(type) * 2 * BLOCK_TOKENS * shard->kv_heads.count * config->head_size *
           config->layer_count;
}

static void load_layer(Model *model, const ModelSetup *setup, int32_t index,
                       const float *const *rope_frequencies) {
    const ModelConfig *config = setup->config;
    const LayerConfig *own = &config->layers[index];
    Layer *layer = &model->layers[index];
    for (WeightRole role = FIRST_LAYER_ROLE; role < ROLE_COUNT; role++) {
        layer->weights[role] = weight_load(setup, role, index);
    }
    int64_t block_bytes =
        model_block_bytes(config, &setup->shard, setup->activation_type) / config->layer_count;
    layer->attention = (Attention){
        .qkv = model->activations[QKV_ROWS],
        .cache = setup->backend->allocate(setup->device, setup->cache_blocks * block_bytes),
        .cache_blocks = setup->cache_blocks,
        .bias = layer->weights[QKV_BIAS].vector,
        .query_norm = layer->weights[QUERY_NORM].vector,
        .key_norm = layer->weights[KEY_NORM].vector,
        .epsilon = config->norm_epsilon,
        .rope_frequencies = rope_frequencies[own->rope],
        .rope_scale = config->ropes[own->rope].scale,
        .score_scale = config->score_scale,
        .window = own->window,
    };
}

Model *model_load(const ModelSetup *setup, Error *error) {
    const Backend *backend = setup->backend;
    const ModelConfig *config = setup->config;
    Model *model = NEW(Model);
    *model = (Model){.backend = backend,
                     .device = setup->device,
                     .config = config,
                     .layers = NEW_ARRAY(Layer, config->layer_count)};
    backend->prepare(setup->device, &setup->geometry);
    for (Activation activation = 0; activation < ACTIVATION_COUNT; activation++) {
        model->activations[activation] = backend->allocate(
            setup->device, activation_bytes(&setup->geometry, setup->activation_type, activation));
    }
    for (WeightRole role = 0; role < FIRST_LAYER_ROLE; role++) {
        model->weights[role] = weight_load(setup, role, 0);
    }
    if (!model->weights[HEAD].matrix) {
        model->weights[HEAD] = model->weights[EMBEDDING];
    }
    const float *frequencies[ROPE_COUNT] = {0};
    for (RopeKind kind = 0; kind < ROPE_COUNT && config->ropes[kind].frequencies; kind++) {
        frequencies[kind] =
            weight_upload(setup, config->ropes[kind].frequencies, config->head_size / 2);
    }
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        load_layer(model, setup, layer, frequencies);
    }
    if (!backend->synchronize(setup->device, error)) {
        model_free(model);
        return NULL;
    }
    return model;
}

void model_free(Model *model) {
    if (model) {
        free(model->layers);
        free(model);
    }
}

/* Each norm is fused with the addition before it, so a layer ends with the next one's norm. */
static const float *norm_before(const Model *model, int32_t layer) {
    return layer < model->config->layer_count ? model->layers[layer].weights[ATTENTION_NORM].vector
                                              : model->weights[FINAL_NORM].vector;
}

void model_forward(void *context, const DeviceStep *step) {
    const Model *model = context;
    const Backend *backend = model->backend;
    Device *device = model->device;
    void *attended = model->activations[ATTENDED];
    void *gated = model->activations[GATED];
    ResidualNorm stream = {.residual = model->activations[RESIDUAL],
                           .normed = model->activations[NORMED],
                           .norm_weight = norm_before(model, 0),
                           .epsilon = model->config->norm_epsilon};

    backend->embed_norm(device, step, model->weights[EMBEDDING].matrix, &stream);
    for (int32_t layer = 0; layer < model->config->layer_count; layer++) {
        const Weight *weights = model->layers[layer].weights;
        const Attention *attention = &model->layers[layer].attention;

        backend->linear(device, step, stream.normed, weights[QKV].matrix, attention->qkv);
        backend->rope_store(device, step, attention);
        backend->attend(device, step, attention, attended);
        stream.addend_weight = weights[ATTENTION_ADDEND_NORM].vector;
        stream.norm_weight = weights[MLP_NORM].vector;
        backend->linear_add_norm(device, step, attended, weights[OUTPUT].matrix,
                                 weights[OUTPUT_BIAS].vector, &stream);

        stream.addend_weight = weights[MLP_ADDEND_NORM].vector;
        stream.norm_weight = norm_before(model, layer + 1);
        if (weights[ROUTER].matrix) {
            Experts experts = {weights[ROUTER].matrix, weights[EXPERT_GATE_UP].matrix,
                               weights[EXPERT_DOWN].matrix};
            backend->experts_add_norm(device, step, &experts, &stream);
        } else {
            backend->gated_linear(device, step, stream.normed, weights[GATE_UP].matrix,
                                  weights[GATE_UP_BIAS].vector, gated);
            backend->linear_add_norm(device, step, gated, weights[DOWN].matrix,
                                     weights[DOWN_BIAS].vector, &stream);
        }
    }
    backend->select(device, step, stream.normed, model->weights[HEAD].matrix);
}
