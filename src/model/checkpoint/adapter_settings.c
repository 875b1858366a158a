#include "adapter_settings.h"

#include <math.h>

#include "../config_reader.h"
#include "llmbatch/model/adapter.h"
#include "llmbatch/text/regex.h"

#define MERGE_IT "merge the adapter with PEFT's merge_and_unload(), and run that model"

enum { DEFAULT_RANK = 8, DEFAULT_ALPHA = 8 };

/* clang-format off */
static const char *const known_keys[] = {
    /* Those that are read here. */
    "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora",
    "init_lora_weights", "target_parameters", "ensure_weight_tying",
    /* Those that only choose which tensors are saved. */
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "modules_to_save", "bias", "lora_bias",
    /* Those without effect on a trained adapter of these families. */
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type",
    "inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size",
    "runtime_config", "eva_config", "loftq_config", "corda_config",
};
/* clang-format on */

/* The others, such as PiSSA's, take the adapter's first values out of the base weights. */
static const char *const plain_initializations[] = {"gaussian", "eva", "orthogonal", "nora"};

static bool is_among(const char *word, const char *const *words, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (strcasecmp(word, words[i]) == 0) {
            return true;
        }
    }
    return false;
}

static bool is_off(const json_t *value) {
    bool is_container = json_is_array(value) || json_is_object(value);
    return json_is_null(value) || json_is_false(value) ||
           (is_container && json_array_size(value) + json_object_size(value) == 0);
}

/* Each of PEFT's variants of LoRA has a key of its own, so one that is yet to come is refused too.
 */
static void refuse_variants(ConfigReader *reader, json_t *source) {
    const char *type = config_word(reader, source, "peft_type", "none");
    if (strcmp(type, "LORA") != 0) {
        CONFIG_REFUSE(reader, "the peft_type '%s' is not supported; LORA is", type);
    }
    const char *initialization = json_string_value(json_member(source, "init_lora_weights"));
    if (initialization &&
        !is_among(initialization, plain_initializations, COUNT_OF(plain_initializations))) {
        CONFIG_REFUSE(reader,
                      "init_lora_weights '%s' is not supported, since the adapter may belong to "
                      "changed base weights; " MERGE_IT,
                      initialization);
    }
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (source, key, value) {
        if (!is_off(value) && !is_among(key, known_keys, COUNT_OF(known_keys))) {
            CONFIG_REFUSE(reader, "'%s' is not supported; " MERGE_IT, key);
        }
    }
}

static void check_patterns(ConfigReader *reader, const json_t *source) {
    json_t *ranks = config_object(reader, source, "rank_pattern");
    json_t *alphas = config_object(reader, source, "alpha_pattern");
    const char *pattern = NULL;
    json_t *value = NULL;
    json_object_foreach (ranks, pattern, value) {
        (void)config_count(reader, ranks, pattern, 1, REQUIRED);
    }
    json_object_foreach (alphas, pattern, value) {
        (void)config_positive(reader, alphas, pattern, REQUIRED);
    }
}

bool adapter_settings_read(const char *directory, AdapterSettings *settings, Error *error) {
    json_t *source = json_read_model_file(directory, ADAPTER_CONFIG, true, error);
    *settings = (AdapterSettings){.source = source};
    if (!source) {
        return false;
    }
    ConfigReader reader = {.error = error};
    refuse_variants(&reader, source);
    check_patterns(&reader, source);
    settings->rank = config_count(&reader, source, "r", 1, DEFAULT_RANK);
    settings->alpha = config_positive(&reader, source, "lora_alpha", DEFAULT_ALPHA);
    settings->is_rank_stabilized = config_flag(&reader, source, "use_rslora", false);
    settings->keeps_head_tied = config_flag(&reader, source, "ensure_weight_tying", false);
    return !reader.failed || FAIL_WITHIN(error, "%s/" ADAPTER_CONFIG, directory);
}

/* Whether the regular expression matches the name's last parts. */
static bool matches_end(const char *pattern, const char *name) {
    char *expression = string_format("(.*\\.)?(%s)$", pattern);
    bool matches = regex_matches_start(text_of(expression), text_of(name));
    free(expression);
    return matches;
}

static double first_match(json_t *patterns, const char *name, double fallback) {
    const char *pattern = NULL;
    json_t *value = NULL;
    json_object_foreach (patterns, pattern, value) {
        if (matches_end(pattern, name)) {
            return json_number_value(value);
        }
    }
    return fallback;
}

float adapter_settings_scale(const AdapterSettings *settings, const char *module,
                             const char *parameter, int64_t *rank) {
    /* PEFT holds its patterns against whichever of the two was targeted. */
    char *whole = string_format("%s.%s", module, parameter);
    const char *name = module;
    const json_t *targets = json_member(settings->source, "target_parameters");
    for (size_t i = 0; i < json_array_size(targets) && name == module; i++) {
        name = matches_end(json_text(json_array_get(targets, i)).data, whole) ? whole : module;
    }
    double own_rank =
        first_match(json_member(settings->source, "rank_pattern"), name, settings->rank);
    double alpha =
        first_match(json_member(settings->source, "alpha_pattern"), name, settings->alpha);
    free(whole);
    *rank = (int64_t)own_rank;
    return (float)(alpha / (settings->is_rank_stabilized ? sqrt(own_rank) : own_rank));
}
