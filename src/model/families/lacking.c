/* Where it can, it goes by keys, so that it also knows each architecture's descendants. */
#include "lacking.h"

#include "llmbatch/base/memory.h"

typedef struct {
    const char *name;
    const char *keys[2]; /* any of which shows it */
} Feature;

static const Feature features[] = {
    {"sparse attention with an indexer (DSA)", {"index_topk"}},
    {"Mamba-2 layers", {"mamba_num_heads", "mamba_n_heads"}},
    {"experts in a latent space", {"moe_latent_size"}},
};

static bool has_feature(const json_t *settings, const Feature *feature) {
    for (size_t i = 0; i < COUNT_OF(feature->keys) && feature->keys[i]; i++) {
        if (json_member(settings, feature->keys[i])) {
            return true;
        }
    }
    return false;
}

static bool has_int4_weights(const json_t *quantization) {
    json_t *groups = json_member(quantization, "config_groups");
    const char *name = NULL;
    json_t *group = NULL;
    json_object_foreach (groups, name, group) {
        const json_t *weights = json_member(group, "weights");
        if (json_number_value(json_member(weights, "num_bits")) == 4 &&
            text_equal(json_text(json_member(weights, "type")), text_of("int"))) {
            return true;
        }
    }
    return false;
}

char *lacking_features(const json_t *source) {
    const json_t *text_model = json_member(source, "text_config");
    const json_t *settings = text_model ? text_model : source;
    const char *names[COUNT_OF(features) + 2];
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(features); i++) {
        if (has_feature(settings, &features[i])) {
            names[count++] = features[i].name;
        }
    }
    if (text_starts_with(json_text(json_member(source, "model_type")), text_of("kimi_k2"))) {
        names[count++] = "a tiktoken tokenizer";
    }
    /* Alone, it would suggest that the same model runs in 16 bits. */
    if (count > 0 && (has_int4_weights(json_member(settings, "quantization_config")) ||
                      has_int4_weights(json_member(source, "quantization_config")))) {
        names[count++] = "INT4 weights";
    }
    Buffer list = {0};
    for (size_t i = 0; i < count; i++) {
        const char *separator = i + 1 < count ? ", " : " and ";
        buffer_printf(&list, "%s%s", i > 0 ? separator : "", names[i]);
    }
    return list.data;
}
