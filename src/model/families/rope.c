/* The arithmetic is float32 in Transformers' order, because a frequency's last bit is worth a
 * thousandth of a radian ten thousand positions in. */
#include "rope.h"

#include <math.h>

typedef struct {
    ConfigReader *reader;
    const json_t *settings, *parameters;
    int32_t max_length; /* the config's */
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
                           parameter(scaling, key, scaling->max_length));
}

static void extend_length(const Scaling *scaling, double length) {
    scaling->rope->max_length = (int32_t)fmin(fmax(scaling->max_length, length), 1 << 29);
}

static void scale_linear(const Scaling *scaling) {
    double factor = parameter(scaling, "factor", REQUIRED);
    for (int32_t i = 0; i < scaling->count; i++) {
        scaling->rope->frequencies[i] /= (float)factor;
    }
    extend_length(scaling, scaling->max_length * factor);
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

/* The index of the frequency that makes `rotations` over `length` positions. */
static double yarn_index(const Scaling *scaling, double length, double rotations) {
    return scaling->count * log(length / (rotations * 2 * M_PI)) / log(scaling->theta);
}

static void scale_yarn(const Scaling *scaling) {
    Rope *rope = scaling->rope;
    double length = original_length(scaling);
    double factor = parameter(scaling, "factor", scaling->max_length / length);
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
    extend_length(scaling, length * factor);
}

/* Past the original length, Transformers gives a whole row other frequencies, so that a token's
 * values would depend on the tokens after it. Rows therefore end there. */
static void scale_longrope(const Scaling *scaling) {
    Rope *rope = scaling->rope;
    double length = original_length(scaling);
    double factor = parameter(scaling, "factor", scaling->max_length / length);
    rope->scale = (float)parameter(scaling, "attention_factor",
                                   factor <= 1 ? 1 : sqrt(1 + log(factor) / log(length)));
    rope->max_length = (int32_t)fmin(scaling->max_length, length);
    const json_t *factors = json_member(scaling->parameters, "short_factor");
    for (int32_t i = 0; i < scaling->count; i++) {
        float stretch = (float)json_number_value(json_array_get(factors, (size_t)i));
        if (stretch <= 0 || json_array_size(factors) != (size_t)scaling->count) {
            CONFIG_REFUSE(scaling->reader, "'short_factor' must list %d positive numbers",
                          scaling->count);
            return;
        }
        rope->frequencies[i] = 1 / (stretch * wave_divisor(scaling, i));
    }
}

/* Pairs span the whole head, and so do the exponents, but only the first pairs turn. */
static void scale_proportional(const Scaling *scaling) {
    double fraction = parameter(scaling, "partial_rotary_factor", 1);
    float factor = (float)parameter(scaling, "factor", 1);
    if (fraction > 1) {
        CONFIG_REFUSE(scaling->reader, "'partial_rotary_factor' must be at most 1");
    }
    for (int32_t i = 0; i < scaling->count; i++) {
        float *frequency = &scaling->rope->frequencies[i];
        *frequency = i + 1 <= fraction * scaling->count ? *frequency / factor : 0;
    }
}

static const char *rope_type(const Scaling *scaling) {
    const char *older = config_word(scaling->reader, scaling->parameters, "type", "default");
    return config_word(scaling->reader, scaling->parameters, "rope_type", older);
}

static void scale(const Scaling *scaling, bool has_longrope) {
    ConfigReader *reader = scaling->reader;
    const char *type = rope_type(scaling);
    /* Phi-3's first configs had these other names for it. */
    bool is_longrope =
        strcmp(type, "longrope") == 0 || strcmp(type, "su") == 0 || strcmp(type, "yarn") == 0;
    if (has_longrope && is_longrope) {
        scale_longrope(scaling);
    } else if (strcmp(type, "linear") == 0) {
        scale_linear(scaling);
    } else if (strcmp(type, "llama3") == 0) {
        scale_llama3(scaling);
    } else if (strcmp(type, "yarn") == 0) {
        scale_yarn(scaling);
    } else if (strcmp(type, "default") != 0) {
        CONFIG_REFUSE(reader,
                      "the RoPE type '%s' is not supported; default, linear, llama3 and yarn are",
                      type);
    }
}

static int32_t read_rotary_size(const Scaling *scaling, int32_t head_size, RopeSource source) {
    const char *key = "partial_rotary_factor";
    double usual = source.rotary_size > 0 ? (double)source.rotary_size / head_size : 1;
    double fraction =
        parameter(scaling, key, config_positive(scaling->reader, scaling->settings, key, usual));
    int32_t size = (int32_t)(head_size * fmin(fraction, 1));
    if (fraction != 1 && !source.may_be_partial) {
        CONFIG_REFUSE(scaling->reader, "'%s' is not supported", key);
    } else if (fraction > 1 || size == 0 || size % 2 != 0) {
        CONFIG_REFUSE(scaling->reader, "'%s' must leave an even part of a head of %d", key,
                      head_size);
    }
    return scaling->reader->failed ? 0 : size;
}

bool rope_is_by_layer_type(const json_t *parameters) {
    return json_member(parameters, "full_attention") ||
           json_member(parameters, "sliding_attention");
}

RopeSource rope_usual_source(const Description *model) {
    const json_t *older = config_object(model->reader, model->settings, "rope_scaling");
    const json_t *newer = config_object(model->reader, model->settings, "rope_parameters");
    return (RopeSource){.parameters = json_object_size(older) > 0 ? older : newer,
                        .theta_key = "rope_theta"};
}

const Rope *rope_read(const Description *model, RopeSource source, int32_t head_size) {
    Scaling scaling = {.reader = model->reader,
                       .settings = model->settings,
                       .parameters = source.parameters,
                       .max_length = model->config->max_length};
    if (rope_is_by_layer_type(source.parameters)) {
        CONFIG_REFUSE(model->reader,
                      "RoPE parameters by layer type are not supported in this place");
    }
    double theta = config_positive(model->reader, model->settings, source.theta_key, 0);
    scaling.theta = parameter(&scaling, "rope_theta", theta > 0 ? theta : REQUIRED);
    bool is_proportional =
        source.may_be_proportional && strcmp(rope_type(&scaling), "proportional") == 0;
    scaling.count =
        (is_proportional ? head_size : read_rotary_size(&scaling, head_size, source)) / 2;

    Rope *rope = allocate(1, sizeof *rope + (size_t)scaling.count * sizeof *rope->frequencies);
    ARRAY_PUSH(&model->config->ropes, rope);
    rope->rotary_size = 2 * scaling.count;
    rope->scale = 1;
    rope->max_length = scaling.max_length;
    for (int32_t i = 0; i < scaling.count; i++) {
        rope->frequencies[i] = 1 / wave_divisor(&scaling, i);
    }
    scaling.rope = rope;
    if (is_proportional) {
        scale_proportional(&scaling);
    } else {
        scale(&scaling, source.has_longrope);
    }
    return rope;
}

double rope_score_gain(const Description *model, RopeSource source) {
    Scaling scaling = {.reader = model->reader, .parameters = source.parameters};
    double strength = parameter_unless_zero(&scaling, "mscale_all_dim", 0);
    if (strength == 0 || strcmp(rope_type(&scaling), "default") == 0) {
        return 1;
    }
    double gain = yarn_gain(parameter(&scaling, "factor", REQUIRED), strength);
    return gain * gain;
}

void rope_assign(Sublayer *attention, const Rope *rope) {
    attention->rope = rope;
    attention->shape.attention.rotary_size = rope ? rope->rotary_size : 0;
}

void rope_read_for_model(const Description *model, RopeSource source, Sublayer *attention) {
    const Rope *rope = rope_read(model, source, attention->shape.attention.head_size);
    rope_assign(attention, rope);
    model->config->max_length = rope->max_length;
}

void rope_read_by_layer_type(const Description *model, const char *local_theta_key,
                             Sublayer *global, Sublayer *local) {
    ConfigReader *reader = model->reader;
    json_t *older = config_object(reader, model->settings, "rope_scaling");
    const json_t *by_type = config_object(reader, model->settings, "rope_parameters");
    if (json_object_size(by_type) > 0 && !rope_is_by_layer_type(by_type)) {
        CONFIG_REFUSE(reader,
                      "'rope_parameters' must have 'full_attention' and 'sliding_attention'");
    }
    json_t *newer = config_object(reader, by_type, "full_attention");
    json_t *merged = newer ? json_copy(newer) : json_object();
    REQUIRE(!older || json_object_update(merged, older) == 0);
    RopeSource full = {.parameters = merged, .theta_key = "rope_theta"};
    RopeSource sliding = {.parameters = config_object(reader, by_type, "sliding_attention"),
                          .theta_key = local_theta_key};
    rope_assign(global, rope_read(model, full, global->shape.attention.head_size));
    rope_assign(local, rope_read(model, sliding, local->shape.attention.head_size));
    json_decref(merged);
}
