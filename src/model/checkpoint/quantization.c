#include "quantization.h"

#include <fnmatch.h>

#include "../config_reader.h"
#include "../sublayers/kinds.h"
#include "llmbatch/text/regex.h"
#include "tensors.h"

#define ONLY_FP8 "is not supported; use a 16-bit or an FP8 checkpoint"

enum { MODELOPT_BLOCK = 128, MAX_BLOCK = 1 << 16, FBGEMM_INPUT_LIMIT = 1200 };

typedef struct {
    ConfigReader reader;
    ModelConfig *config;
    json_t *targets, *ignored; /* lists of patterns */
} Declaration;

static void add_patterns(json_t *patterns, const json_t *object, const char *key) {
    json_t *list = json_member(object, key);
    REQUIRE(!json_is_array(list) || json_array_extend(patterns, list) == 0);
}

static void read_block(Declaration *declaration, const json_t *object, const char *key) {
    const json_t *sides = json_member(object, key);
    int64_t rows = 0;
    int64_t columns = 0;
    if (json_array_size(sides) != 2 ||
        !json_whole_number(json_array_get(sides, 0), 1, MAX_BLOCK, &rows) ||
        !json_whole_number(json_array_get(sides, 1), 1, MAX_BLOCK, &columns)) {
        CONFIG_REFUSE(&declaration->reader, "'%s' must be two sizes, such as [128, 128]", key);
    }
    ModelConfig *config = declaration->config;
    if (config->block_rows > 0 &&
        (rows != config->block_rows || columns != config->block_columns)) {
        CONFIG_REFUSE(&declaration->reader, "FP8 blocks of several sizes are not supported");
    }
    config->block_rows = (int32_t)rows;
    config->block_columns = (int32_t)columns;
}

static void read_plain_fp8(Declaration *declaration, const json_t *object) {
    const char *format = config_word(&declaration->reader, object, "fmt", "e4m3");
    if (strcmp(format, "e4m3") != 0 && strcmp(format, "float8_e4m3fn") != 0) {
        CONFIG_REFUSE(&declaration->reader, "the FP8 format '%s' is not supported; e4m3 is",
                      format);
    }
    if (json_member(object, "weight_block_size")) {
        read_block(declaration, object, "weight_block_size");
    }
    json_push(declaration->targets, json_string("Linear"));
}

static void read_group(Declaration *declaration, const json_t *group) {
    ConfigReader *reader = &declaration->reader;
    const json_t *weights = config_object(reader, group, "weights");
    if (!weights) {
        return; /* it rounds only activations */
    }
    const char *type = config_word(reader, weights, "type", "int");
    int32_t bits = config_count(reader, weights, "num_bits", 1, 8);
    const char *strategy = config_word(reader, weights, "strategy", "tensor");
    if (strcmp(type, "float") != 0 || bits != 8) {
        CONFIG_REFUSE(reader, "compressed-tensors with %s%d weights " ONLY_FP8, type, bits);
    } else if (!config_flag(reader, weights, "symmetric", true)) {
        CONFIG_REFUSE(reader, "FP8 weights that are not symmetric are not supported");
    } else if (strcmp(strategy, "block") == 0) {
        read_block(declaration, weights, "block_structure");
    } else if (strcmp(strategy, "tensor") != 0 && strcmp(strategy, "channel") != 0) {
        CONFIG_REFUSE(reader,
                      "the FP8 strategy '%s' is not supported; tensor, channel and block are",
                      strategy);
    }
    /* Where groups differ in this, no input is rounded. */
    declaration->config->is_weight_only |= !config_object(reader, group, "input_activations");
    add_patterns(declaration->targets, group, "targets");
}

static void read_compressed_tensors(Declaration *declaration, const json_t *object) {
    ConfigReader *reader = &declaration->reader;
    const char *sparsity =
        config_word(reader, config_object(reader, object, "sparsity_config"), "format", "dense");
    if (strcmp(sparsity, "dense") != 0) {
        CONFIG_REFUSE(reader, "compressed-tensors in the format '%s' " ONLY_FP8, sparsity);
    }
    if (json_object_size(json_member(object, "transform_config")) > 0) {
        CONFIG_REFUSE(reader, "compressed-tensors with a 'transform_config' is not supported");
    }
    json_t *groups = config_object(reader, object, "config_groups");
    const char *name = NULL;
    json_t *group = NULL;
    json_object_foreach (groups, name, group) {
        read_group(declaration, group);
    }
}

static void read_modelopt(Declaration *declaration, const json_t *object) {
    const json_t *nested = config_object(&declaration->reader, object, "quantization");
    add_patterns(declaration->ignored, nested, "exclude_modules");
    const char *algorithm =
        config_word(&declaration->reader, nested ? nested : object, "quant_algo", NULL);
    if (!algorithm) {
        return; /* only the cache was quantised */
    }
    if (strcasecmp(algorithm, "FP8_PB_WO") == 0) {
        declaration->config->block_rows = declaration->config->block_columns = MODELOPT_BLOCK;
        declaration->config->is_weight_only = true;
    } else if (strcasecmp(algorithm, "FP8") != 0 &&
               strcasecmp(algorithm, "FP8_PER_CHANNEL_PER_TOKEN") != 0) {
        CONFIG_REFUSE(&declaration->reader, "ModelOpt's quantisation %s " ONLY_FP8, algorithm);
    }
    json_push(declaration->targets, json_string("Linear"));
}

static void read_mxfp4(Declaration *declaration) {
    ModelConfig *config = declaration->config;
    const MoeShape *shape = model_config_moe(config);
    if (!shape || shape->expert.gate != GATE_CLAMPED) {
        CONFIG_REFUSE(&declaration->reader, "the quantisation 'mxfp4' is supported only for "
                                            "gpt-oss; use a 16-bit or an FP8 checkpoint");
        return;
    }
    if (config->hidden_size % MXFP4_BLOCK != 0 || shape->expert.width % MXFP4_BLOCK != 0) {
        CONFIG_REFUSE(&declaration->reader, "MXFP4 needs widths that are multiples of %d",
                      MXFP4_BLOCK);
    }
    for (size_t i = 0; i < config->sublayers.count; i++) {
        if (config->sublayers.items[i].type == &moe_type) {
            moe_store_as_gpt_oss(&config->sublayers.items[i], true);
        }
    }
}

static void read_method(Declaration *declaration, const json_t *object, const char *method) {
    static const char *const ignore_keys[] = {"modules_to_not_convert", "ignored_layers", "ignore",
                                              "exclude_modules"};
    for (size_t i = 0; i < COUNT_OF(ignore_keys); i++) {
        add_patterns(declaration->ignored, object, ignore_keys[i]);
    }
    method = config_word(&declaration->reader, object, "quant_method", method);
    if (strcmp(method, "fp8") == 0) {
        read_plain_fp8(declaration, object);
    } else if (strcmp(method, "fbgemm_fp8") == 0) {
        read_plain_fp8(declaration, object);
        declaration->config->input_limit = (float)config_positive(
            &declaration->reader, object, "activation_scale_ub", FBGEMM_INPUT_LIMIT);
    } else if (strcmp(method, "compressed-tensors") == 0) {
        read_compressed_tensors(declaration, object);
    } else if (strcmp(method, "modelopt") == 0) {
        read_modelopt(declaration, object);
    } else if (strcmp(method, "mxfp4") == 0) {
        read_mxfp4(declaration);
    } else {
        CONFIG_REFUSE(&declaration->reader, "the quantisation '%s' " ONLY_FP8, method);
    }
}

/* A plain name stands for whole parts of a module's, so "mlp.gate" is not in "mlp.gate_proj". */
static bool matches(const char *pattern, const char *module) {
    if (strncmp(pattern, "re:", 3) == 0) {
        return regex_matches_start(text_of(pattern + 3), text_of(module));
    }
    if (strchr(pattern, '*')) {
        return fnmatch(pattern, module, 0) == 0;
    }
    for (const char *at = module; *pattern && (at = strstr(at, pattern)); at++) {
        char next = at[strlen(pattern)];
        if ((at == module || at[-1] == '.') && (next == '.' || next == '\0')) {
            return true;
        }
    }
    return strcmp(pattern, "Linear") == 0;
}

static bool is_listed(const json_t *patterns, const char *module) {
    for (size_t i = 0; i < json_array_size(patterns); i++) {
        if (matches(json_text(json_array_get(patterns, i)).data, module)) {
            return true;
        }
    }
    return false;
}

/* The first expert speaks for the others, of which there may be thousands. */
static bool is_declared(const Piece *piece, const void *context) {
    const Declaration *declaration = context;
    if (piece->expert > 0) {
        return true;
    }
    char *module =
        string_format("%.*s", (int)(strrchr(piece->name, '.') - piece->name), piece->name);
    bool declared =
        is_listed(declaration->targets, module) && !is_listed(declaration->ignored, module);
    free(module);
    return declared;
}

bool quantization_read(const char *directory, const json_t *settings, ModelConfig *config,
                       Error *error) {
    static const char modelopt_name[] = "hf_quant_config.json";
    json_t *modelopt = json_read_model_file(directory, modelopt_name, false, error);
    if (!modelopt) {
        return false;
    }
    Declaration declaration = {{.error = error}, config, json_array(), json_array()};
    const json_t *own = config_object(&declaration.reader, settings, "quantization_config");
    const json_t *older = config_object(&declaration.reader, settings, "compression_config");
    if (own) {
        read_method(&declaration, own,
                    json_member(own, "quant_algo") ? "modelopt" : "without a quant_method");
    } else if (older) {
        read_method(&declaration, older, "compressed-tensors");
    } else {
        read_method(&declaration, modelopt, "modelopt");
    }
    bool ok = !declaration.reader.failed ||
              FAIL_WITHIN(error, "%s/%s", directory,
                          own || older || json_object_size(modelopt) == 0 ? "config.json"
                                                                          : modelopt_name);
    if (ok && json_array_size(declaration.targets) > 0) {
        tensors_mark_fp8(config, is_declared, &declaration);
    }
    json_decref(declaration.targets);
    json_decref(declaration.ignored);
    json_decref(modelopt);
    return ok;
}

static bool is_any(const Piece *piece, const void *context) {
    (void)piece, (void)context;
    return true;
}

void model_config_quantize(ModelConfig *config) {
    if (!config->has_fp8_weights) {
        config->block_rows = config->block_columns = 0;
        config->is_weight_only = false;
        config->input_limit = 0;
        tensors_mark_fp8(config, is_any, NULL);
    }
}
