#include "llmbatch/model/config.h"

#include "checkpoint/quantization.h"
#include "families/family.h"

static void read_end_tokens(ConfigReader *reader, const json_t *source, ModelConfig *config) {
    const json_t *value = json_member(source, "eos_token_id");
    size_t count = json_is_array(value) ? json_array_size(value) : value != NULL;
    for (size_t i = 0; i < count; i++) {
        int64_t id = 0;
        if (!json_whole_number(json_is_array(value) ? json_array_get(value, i) : value, INT32_MIN,
                               INT32_MAX, &id)) {
            CONFIG_REFUSE(reader, "'eos_token_id', here and in generation_config.json, must be a "
                                  "token id or a list of them");
        }
        ARRAY_PUSH(&config->end_tokens, (int32_t)id);
    }
}

static bool interpret(const char *directory, ModelConfig *config, Error *error) {
    ConfigReader reader = {.error = error};
    json_t *settings = family_describe(&reader, config);
    read_end_tokens(&reader, settings, config);
    read_end_tokens(&reader, config->source, config); /* not the same in a multimodal config */
    read_end_tokens(&reader, config->generation, config);
    bool ok = reader.failed ? FAIL_WITHIN(error, "%s/config.json", directory)
                            : quantization_read(directory, settings, config, error);
    json_decref(settings);
    return ok;
}

ModelConfig *model_config_load(const char *directory, Error *error) {
    ModelConfig *config = NEW(ModelConfig);
    config->source = json_read_model_file(directory, "config.json", true, error);
    if (config->source) {
        config->generation =
            json_read_model_file(directory, "generation_config.json", false, error);
    }
    if (!config->generation || !interpret(directory, config, error)) {
        model_config_free(config);
        config = NULL;
    }
    return config;
}

void model_config_free(ModelConfig *config) {
    if (config) {
        for (size_t i = 0; i < config->ropes.count; i++) {
            free(config->ropes.items[i]);
        }
        free(config->ropes.items);
        free(config->sublayers.items);
        free(config->end_tokens.items);
        json_decref(config->source);
        json_decref(config->generation);
        free(config);
    }
}

bool model_config_quantize_cache(ModelConfig *config, Error *error) {
    config->has_fp8_cache = true;
    for (size_t i = 0; i < config->sublayers.count; i++) {
        if (config->sublayers.items[i].type == &latent_attention_type) {
            return FAIL(error, "--kv-cache-dtype fp8 is not supported for latent attention (MLA), "
                               "whose cache is compressed already");
        }
        if (config->sublayers.items[i].type == &attention_type) {
            config->sublayers.items[i].shape.attention.has_fp8_cache = true;
        }
    }
    return true;
}

ModelConfig model_config_cut(const ModelConfig *config, int32_t layers) {
    ModelConfig cut = *config;
    cut.layer_count = layers;
    memset(&cut.sublayers, 0, sizeof cut.sublayers);
    for (size_t i = 0; i < config->sublayers.count; i++) {
        const Sublayer *sublayer = &config->sublayers.items[i];
        if (sublayer->layer == NO_LAYER || sublayer->layer < layers) {
            ARRAY_PUSH(&cut.sublayers, *sublayer);
        }
    }
    return cut;
}

const char *model_config_quantization_note(const ModelConfig *config) {
    /* By experts, other weights and cache. */
    static const char *const notes[2][2][2] = {
        {{"", " with an FP8 KV cache"}, {" with FP8 weights", " with FP8 weights and KV cache"}},
        {{" with MXFP4 experts", " with MXFP4 experts and an FP8 KV cache"},
         {" with MXFP4 experts and FP8 attention weights",
          " with MXFP4 experts, and FP8 attention weights and KV cache"}}};
    const MoeShape *moe = model_config_moe(config);
    return notes[moe && moe->is_mxfp4][config->has_fp8_weights][config->has_fp8_cache];
}

const MoeShape *model_config_moe(const ModelConfig *config) {
    for (size_t i = 0; i < config->sublayers.count; i++) {
        if (config->sublayers.items[i].type == &moe_type) {
            return &config->sublayers.items[i].shape.moe;
        }
    }
    return NULL;
}
