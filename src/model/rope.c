/* The arithmetic is float32 in Transformers' order, because a frequency's last bit is worth a
 * thousandth of a radian ten thousand positions in. */
#include "rope.h"

#include <math.h>

typedef struct {
    ConfigReader *reader;
    const json_t *settings, *parameters;
    ModelConfig *config;
    Rope *rope;
    double theta;
    int32_t count; /* of frequencies */
} Scaling;

static float wave_divisor(const Scaling *scaling, int32_t i) {
    return powf((float)scaling->theta, (float)i / (float)scaling->count);
}

static double parameter(const Scaling *scaling, const char *key, double fallback) {
    return config_positive(scaling->reader, scaling->parameters, key, fallback);
}

/* For YaRN's keys, where Transformers takes 0 for absent. */
static double parameter_unless_zero(const Scaling *scaling, const char *key, double fallback) {
    const json_t *value = json_member(scaling->parameters, key);
    bool is_zero = json_is_number(value) && json_number_value(value) == 0;
    return is_zero ? fallback : parameter(scaling, key, fallback);
}

static double original_length(const Scaling *scaling) {
    const char *key = "original_max_position_embeddings";
    return config_positive(scaling->reader, scaling->settings, key,
                           parameter(scaling, key, scaling->config->max_length));
}

/* Gemma 3's configs give the length that their scaling has already extended. */
static void extend_length(ModelConfig *config, double length) {
    if (!(config->features & HAS_LOCAL_ROPE)) {
        config->max_length = (int32_t)fmin(fmax(config->max_length, length), 1 << 29);
    }
}

static void scale_linear(const Scaling *scaling) {
    double factor = parameter(scaling, "factor", REQUIRED);
    for (int32_t i = 0; i < scaling->count; i++) {
        scaling->rope->frequencies[i] /= (float)factor;
    }
    extend_length(scaling->config, scaling->config->max_length * factor);
}

static void scale_llama3(const Scaling *scaling) {
    float factor = (float)parameter(scaling, "factor", REQUIRED);
    double low = parameter(scaling, "low_freq_factor", REQUIRED);
    double high = parameter(scaling, "high_freq_factor", REQUIRED);
    double length = original_length(scaling);
    for (int32_t i = 0; i < scaling->count; i++) {
        float *frequency = &scaling->rope->frequencies[i];
        float wavelength = 1 / *frequency * (float)(2 * M_PI);
        if (wavelength > (float)(length / low)) {
            *frequency /= factor;
        } else if (wavelength >= (float)(length / high)) {
            float smooth = (1 / wavelength * (float)length - (float)low) / (float)(high - low);
            *frequency = (1 - smooth) * *frequency / factor + smooth * *frequency;
        }
    }
}

static double yarn_gain(double factor, double strength) {
    return factor <= 1 ? 1 : 0.1 * strength * log(factor) + 1;
}

/* The index of the frequency that turns `turns` times over `length` positions. */
static double yarn_index(const Scaling *scaling, double length, double turns) {
    return scaling->count * log(length / (turns * 2 * M_PI)) / log(scaling->theta);
}

static void scale_yarn(const Scaling *scaling) {
    Rope *rope = scaling->rope;
    double length = original_length(scaling);
    double factor = parameter(scaling, "factor", scaling->config->max_length / length);
    double gain = parameter_unless_zero(scaling, "mscale", 0);
    double common_gain = parameter_unless_zero(scaling, "mscale_all_dim", 0);
    rope->scale = (float)parameter(scaling, "attention_factor",
                                   gain > 0 && common_gain > 0
                                       ? yarn_gain(factor, gain) / yarn_gain(factor, common_gain)
                                       : yarn_gain(factor, 1));

    double low = yarn_index(scaling, length, parameter_unless_zero(scaling, "beta_fast", 32));
    double high = yarn_index(scaling, length, parameter_unless_zero(scaling, "beta_slow", 1));
    bool truncate = config_flag(scaling->reader, scaling->parameters, "truncate", true);
    low = fmax(truncate ? floor(low) : low, 0);
    high = fmin(truncate ? ceil(high) : high, 2 * scaling->count - 1);
    float width = high == low ? 0.001F : (float)(high - low);
    for (int32_t i = 0; i < scaling->count; i++) {
        float kept = 1 - fminf(fmaxf(((float)i - (float)low) / width, 0), 1);
        float stretched = 1 / ((float)factor * wave_divisor(scaling, i));
        rope->frequencies[i] = stretched * (1 - kept) + rope->frequencies[i] * kept;
    }
    extend_length(scaling->config, length * factor);
}

static bool is_by_layer_type(const json_t *parameters) {
    return json_member(parameters, "full_attention") ||
           json_member(parameters, "sliding_attention");
}

/* Where `parameters` lack rope_theta, the setting `theta_key` gives it. */
static void read_one(Scaling scaling, const json_t *parameters, const char *theta_key,
                     RopeKind kind) {
    ConfigReader *reader = scaling.reader;
    if (is_by_layer_type(parameters)) {
        CONFIG_REFUSE(
            reader,
            "RoPE parameters by layer type are supported only in Gemma 3's 'rope_parameters'");
    }
    scaling.parameters = parameters;
    double theta = config_positive(reader, scaling.settings, theta_key, 0);
    scaling.theta = parameter(&scaling, "rope_theta", theta > 0 ? theta : REQUIRED);
    const char *partial = "partial_rotary_factor";
    if (parameter(&scaling, partial, config_positive(reader, scaling.settings, partial, 1)) != 1) {
        CONFIG_REFUSE(reader, "'%s' is not supported", partial);
    }
    scaling.rope = &scaling.config->ropes[kind];
    *scaling.rope = (Rope){.frequencies = NEW_ARRAY(float, scaling.count), .scale = 1};
    for (int32_t i = 0; i < scaling.count; i++) {
        scaling.rope->frequencies[i] = 1 / wave_divisor(&scaling, i);
    }

    const char *type = config_word(reader, scaling.parameters, "rope_type",
                                   config_word(reader, scaling.parameters, "type", "default"));
    if (strcmp(type, "linear") == 0) {
        scale_linear(&scaling);
    } else if (strcmp(type, "llama3") == 0) {
        scale_llama3(&scaling);
    } else if (strcmp(type, "yarn") == 0) {
        scale_yarn(&scaling);
    } else if (strcmp(type, "default") != 0) {
        CONFIG_REFUSE(reader,
                      "the RoPE type '%s' is not supported; default, linear, llama3 and yarn are",
                      type);
    }
}

void rope_read(ConfigReader *reader, const json_t *settings, ModelConfig *config) {
    Scaling scaling = {
        .reader = reader, .settings = settings, .config = config, .count = config->head_size / 2};
    json_t *old_spelling = config_object(reader, settings, "rope_scaling");
    const json_t *parameters = config_object(reader, settings, "rope_parameters");
    if (!(config->features & HAS_LOCAL_ROPE)) {
        read_one(scaling, json_object_size(old_spelling) > 0 ? old_spelling : parameters,
                 "rope_theta", ROPE_GLOBAL);
        return;
    }
    if (json_object_size(parameters) > 0 && !is_by_layer_type(parameters)) {
        CONFIG_REFUSE(reader,
                      "'rope_parameters' must have 'full_attention' and 'sliding_attention'");
    }
    json_t *full = config_object(reader, parameters, "full_attention");
    json_t *global = full ? json_copy(full) : json_object();
    REQUIRE(!old_spelling || json_object_update(global, old_spelling) == 0);
    read_one(scaling, global, "rope_theta", ROPE_GLOBAL);
    read_one(scaling, config_object(reader, parameters, "sliding_attention"),
             "rope_local_base_freq", ROPE_LOCAL);
    json_decref(global);
}
