/* Loads a shard of a stage's sublayers, and runs them one after another. */
#include "llmbatch/model/model.h"

#include "activations.h"
#include "checkpoint/weights.h"
#include "llmbatch/base/pulse.h"
#include "state_map.h"
#include "sublayers/kinds.h"

struct Model {
    Pass pass; /* all but what changes from step to step and from sublayer to sublayer */
    LoadedSublayer *sublayers;
    size_t count;
    bool is_first_stage, is_last_stage;
    ARRAY(BlockSwap) swaps; /* for each array of the KV cache, without moves */
};

static LoadedSublayer load_sublayer(const ModelSetup *setup, const Sublayer *sublayer) {
    LoadedSublayer loaded = {.described = sublayer,
                             .shape = sublayer_slice(setup->config, sublayer, setup->shard).shape};
    for (int weight = 0; weight < MAX_WEIGHTS; weight++) {
        loaded.weights[weight] = weight_load(setup, sublayer, weight);
    }
    if (sublayer->rope) {
        loaded.rope_frequencies =
            weight_upload(setup, sublayer->rope->frequencies, sublayer->rope->rotary_size / 2);
    }
    return loaded;
}

/* Each sublayer is read while the one before it is loaded. */
static void load_weights(Model *model, const ModelSetup *setup) {
    const Sublayer *embedding = setup->config->sublayers.items;
    const Sublayer *own = embedding + setup->stage.first;
    ReadAhead *ahead = read_ahead_create(setup->checkpoint);
    weights_want(setup, own, ahead);
    read_ahead_advance(ahead);
    for (size_t i = 0; i < model->count; i++) {
        if (i + 1 < model->count) {
            weights_want(setup, &own[i + 1], ahead);
        } else if (model->is_last_stage && !sublayer_has(&own[i], VOCAB_MATRIX) &&
                   own != embedding) {
            weights_want(setup, embedding, ahead);
        }
        read_ahead_advance(ahead);
        model->sublayers[i] = load_sublayer(setup, &own[i]);
    }
    read_ahead_free(ahead);
    Weight *head = &model->sublayers[model->count - 1].weights[VOCAB_MATRIX];
    if (model->is_last_stage && !head->matrix) {
        *head = model->is_first_stage ? model->sublayers[0].weights[VOCAB_MATRIX]
                                      : weight_load(setup, embedding, VOCAB_MATRIX);
    }
}

static void allocate_activations(Model *model, const ModelSetup *setup) {
    ActivationSizes sizes =
        activation_sizes(setup->config, setup->stage, setup->shard, setup->activation_type,
                         setup->blueprint->limits.max_tokens);
    Pass *pass = &model->pass;
    pass->activation_type = setup->activation_type;
    pass->stream.residual = setup->backend->allocate(setup->device, sizes.residual_bytes);
    pass->stream.normed = setup->backend->allocate(setup->device, sizes.normed_bytes);
    for (int array = 0; array < MAX_SCRATCH_ARRAYS; array++) {
        pass->scratch[array] = setup->backend->allocate(setup->device, sizes.scratch_bytes[array]);
    }
}

static void allocate_state(Model *model, const ModelSetup *setup) {
    StateMap map = state_map_create(setup->config, setup->stage, setup->shard,
                                    setup->activation_type, setup->blueprint->limits.max_length);
    int64_t blocks =
        setup->cache_blocks + (int64_t)setup->blueprint->limits.snapshots * map.plan.slab_blocks;
    void **arrays = NEW_ARRAY(void *, map.unit_bytes.count);
    for (size_t i = 0; i < map.unit_bytes.count; i++) {
        arrays[i] = setup->backend->allocate(setup->device, blocks * map.unit_bytes.items[i]);
        if (setup->swap_blocks > 0) {
            BlockSwap swap = {.cache = arrays[i], .block_bytes = map.unit_bytes.items[i]};
            swap.swap =
                setup->backend->allocate_swap(setup->device, setup->swap_blocks * swap.block_bytes);
            ARRAY_PUSH(&model->swaps, swap);
            pulse_beat();
        }
    }
    for (size_t i = 0; i < model->count; i++) {
        const StatePlace *place = &map.places[setup->stage.first + i];
        if (place->array != NO_STATE && arrays[place->array]) {
            model->sublayers[i].state = (char *)arrays[place->array] + place->offset;
            model->sublayers[i].block_stride = place->block_stride;
            model->sublayers[i].block_table = place->block_table;
        }
    }
    free(arrays);
    state_map_free(&map);
}

Model *model_load(const ModelSetup *setup, Error *error) {
    const ModelConfig *config = setup->config;
    size_t count = setup->stage.end - setup->stage.first;
    Model *model = NEW(Model);
    *model = (Model){.pass = {.backend = setup->backend,
                              .device = setup->device,
                              .config = config,
                              .cache_blocks = setup->cache_blocks,
                              .stream = {.epsilon = config->norm_epsilon, .may_divide_rows = true}},
                     .sublayers = NEW_ARRAY(LoadedSublayer, count),
                     .count = count,
                     .is_first_stage = setup->stage.first == 0,
                     .is_last_stage = stage_has_head(config, setup->stage)};
    setup->backend->prepare(setup->device, setup->blueprint);
    /* The weights come first, so that a new matrix can borrow the others' room to try its GEMM. */
    load_weights(model, setup);
    allocate_activations(model, setup);
    allocate_state(model, setup);
    setup->backend->load_kernels(setup->device, model_forward, model);
    if (!setup->backend->synchronize(setup->device, error)) {
        model_free(model);
        return NULL;
    }
    return model;
}

void model_free(Model *model) {
    if (model) {
        free(model->sublayers);
        free(model->swaps.items);
        free(model);
    }
}

static void swap_all_arrays(const Model *model, const BlockMove *moves, int32_t count,
                            bool is_inward) {
    for (size_t i = 0; count > 0 && i < model->swaps.count; i++) {
        BlockSwap swap = model->swaps.items[i];
        swap.moves = moves;
        swap.count = count;
        swap.is_inward = is_inward;
        model->pass.backend->swap_blocks(model->pass.device, &swap);
    }
}

void model_swap(void *context, const Step *step) {
    swap_all_arrays(context, step->moves, step->swap_in_count, true);
    swap_all_arrays(context, step->moves + step->swap_in_count, step->swap_out_count, false);
}

static int64_t residual_values(const Model *model, const Step *step) {
    return (int64_t)step->token_count * model->pass.config->hidden_size;
}

void model_receive(void *context, const Step *step) {
    const Model *model = context;
    if (!model->is_first_stage) {
        model->pass.backend->receive_residual(model->pass.device, model->pass.stream.residual,
                                              residual_values(model, step));
    }
}

void model_send(void *context, const Step *step) {
    const Model *model = context;
    if (!model->is_last_stage) {
        model->pass.backend->send_residual(model->pass.device, model->pass.stream.residual,
                                           residual_values(model, step));
    }
}

void model_forward(void *context, const DeviceStep *step) {
    const Model *model = context;
    const LoadedSublayer *last = &model->sublayers[model->count - 1];
    Pass pass = model->pass;
    pass.step = step;
    if (!model->is_first_stage) {
        ResidualNorm received = pass.stream;
        received.norm_weight = model->sublayers[0].weights[INPUT_NORM].vector;
        received.may_divide_rows = false; /* every shard has them all, and need not gather */
        pass.backend->norm(pass.device, step, &received);
    }
    for (const LoadedSublayer *sublayer = model->sublayers; sublayer <= last; sublayer++) {
        pass.stream.addend_weight = sublayer->weights[ADDEND_NORM].vector;
        pass.stream.residual_scale = sublayer->weights[RESIDUAL_SCALE].vector;
        pass.stream.sum_weight = sublayer->weights[SUM_NORM].vector;
        pass.stream.branch = sublayer->described->is_branch ? pass.scratch[BRANCH_ADDEND] : NULL;
        pass.stream.norm_weight = sublayer < last ? sublayer[1].weights[INPUT_NORM].vector : NULL;
        sublayer->described->type->forward(sublayer, &pass);
    }
}
