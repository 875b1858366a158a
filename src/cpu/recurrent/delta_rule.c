/* Gated DeltaNet in its recurrent form, fused with the causal convolution before it and the gated
 * norm after it. A task takes one key head of one row through all of the row's tokens in the step,
 * so the head's state stays in the processor's cache. Given and generated tokens take this one
 * form, so it does not matter where a row is cut. */
#include <math.h>

#include "../common/rows.h"
#include "../runtime/device.h"

typedef struct {
    const Step *step;
    const DeltaNet *layer;
    float *output;
    int32_t wave;
} Scanning;

/* One token, as one row's task sees it. */
typedef struct {
    const DeltaNet *layer;
    const float *inputs, *gates;
    float *memories; /* [value_heads, key_size, value_size] */
    float *history;  /* [channels, conv_taps - 1], oldest first */
} Token;

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x)); /* past 20 they are equal in float32 */
}

/* SiLU of the convolution of `count` channels, whose history it moves on by this token. */
static void convolve(const Token *token, int64_t first, int64_t count, float *output) {
    int32_t past = token->layer->shape.conv_taps - 1;
    for (int64_t channel = first; channel < first + count; channel++) {
        const float *taps = token->layer->conv + channel * (past + 1);
        float *history = token->history + channel * past;
        float sum = 0;
        for (int32_t i = 0; i < past; i++) {
            sum += taps[i] * history[i];
            history[i] = i + 1 < past ? history[i + 1] : token->inputs[channel];
        }
        sum += taps[past] * token->inputs[channel];
        output[channel - first] = sum * sigmoid(sum);
    }
}

static void scale_to_length(float *vector, int32_t size, float length) {
    float squares = 0;
    for (int32_t i = 0; i < size; i++) {
        squares += vector[i] * vector[i];
    }
    float factor = length / sqrtf(squares + 1e-6F);
    for (int32_t i = 0; i < size; i++) {
        vector[i] *= factor;
    }
}

/* Decays the head's memory, corrects what it recalls for `key` towards `value`, and reads it. */
static void update_and_read(const Token *token, int64_t head, const float *query, const float *key,
                            const float *value, float *restrict read) {
    const DeltaNet *layer = token->layer;
    int32_t size = layer->shape.value_size;
    float *restrict memory = token->memories + head * layer->shape.key_size * size;
    float strength = sigmoid(token->gates[head]);
    float a = token->gates[delta_net_gate_width(&layer->shape) + head];
    float step = softplus(a + layer->step_bias[head]);
    float decay = expf(-expf(layer->log_decay_rates[head]) * step);

    float correction[MAX_DELTA_HEAD_SIZE] = {0};
    for (int64_t i = 0; i < layer->shape.key_size; i++) {
        for (int32_t j = 0; j < size; j++) {
            memory[i * size + j] *= decay;
            correction[j] += key[i] * memory[i * size + j];
        }
    }
    for (int32_t j = 0; j < size; j++) {
        correction[j] = strength * (value[j] - correction[j]);
        read[j] = 0;
    }
    for (int64_t i = 0; i < layer->shape.key_size; i++) {
        for (int32_t j = 0; j < size; j++) {
            memory[i * size + j] += key[i] * correction[j];
            read[j] += query[i] * memory[i * size + j];
        }
    }
}

static void run_key_head(const Token *token, int64_t key_head, float *outputs) {
    const DeltaNet *layer = token->layer;
    const DeltaNetShape *shape = &layer->shape;
    int64_t keys = delta_net_key_width(shape);
    float query[MAX_DELTA_HEAD_SIZE] = {0};
    float key[MAX_DELTA_HEAD_SIZE] = {0};
    convolve(token, key_head * shape->key_size, shape->key_size, query);
    convolve(token, keys + key_head * shape->key_size, shape->key_size, key);
    scale_to_length(query, shape->key_size, 1 / sqrtf((float)shape->key_size));
    scale_to_length(key, shape->key_size, 1);

    int64_t group = shape->value_heads / shape->key_heads;
    for (int64_t head = key_head * group; head < (key_head + 1) * group; head++) {
        int64_t column = head * shape->value_size;
        float value[MAX_DELTA_HEAD_SIZE] = {0};
        convolve(token, 2 * keys + column, shape->value_size, value);
        float *output = outputs + column;
        update_and_read(token, head, query, key, value, output);
        row_norm(output, output, layer->norm_weight, shape->value_size, layer->epsilon);
        const float *z = token->inputs + delta_net_channels(shape) + column;
        for (int32_t j = 0; j < shape->value_size; j++) {
            output[j] *= z[j] * sigmoid(z[j]);
        }
    }
}

/* From `source`, or zeros if that is NULL. */
static void fill(float *state, const float *source, int64_t first, int64_t count) {
    if (source) {
        memcpy(state + first, source + first, (size_t)count * sizeof *state);
    } else {
        memset(state + first, 0, (size_t)count * sizeof *state);
    }
}

static void fill_key_head(const DeltaNetShape *shape, float *state, const float *source,
                          int64_t key_head) {
    int64_t past = shape->conv_taps - 1;
    int64_t keys = delta_net_key_width(shape);
    int64_t size = shape->key_size;
    int64_t values = delta_net_output_width(shape) / shape->key_heads;
    int64_t history = delta_net_output_width(shape) * size;
    fill(state, source, key_head * values * size, values * size);
    fill(state, source, history + key_head * size * past, size * past);
    fill(state, source, history + (keys + key_head * size) * past, size * past);
    fill(state, source, history + (2 * keys + key_head * values) * past, values * past);
}

static bool continues_decoding(const Step *step, int64_t span) {
    return span > 0 && span < step->decode_count &&
           step->spans[span].slot == step->spans[span - 1].slot;
}

/* The task of a row's first decode span takes the others too, since they depend on each other. */
static void scan_span(void *context, int64_t task, int thread) {
    (void)thread;
    const Scanning *scanning = context;
    const Step *step = scanning->step;
    const DeltaNet *layer = scanning->layer;
    const DeltaNetShape *shape = &layer->shape;
    int64_t key_head = task % shape->key_heads;
    int64_t number = task / shape->key_heads;
    const StepSpan *span = &step->spans[number];
    if (span->wave != scanning->wave || continues_decoding(step, number)) {
        return;
    }
    int64_t end = span->first_token + span->token_count;
    while (continues_decoding(step, ++number)) {
        end++;
    }
    float *state = layer->state + span->to_state * layer->block_stride;
    REQUIRE(state);
    const float *source =
        span->first_position > 0 ? layer->state + span->from_state * layer->block_stride : NULL;
    if (source != state) {
        fill_key_head(shape, state, source, key_head);
    }
    Token token = {.layer = layer,
                   .memories = state,
                   .history = state + delta_net_output_width(shape) * shape->key_size};
    for (int64_t index = span->first_token; index < end; index++) {
        token.inputs = (const float *)layer->qkvz + index * delta_net_input_width(shape);
        token.gates = (const float *)layer->gates + index * 2 * delta_net_gate_width(shape);
        run_key_head(&token, key_head, scanning->output + index * delta_net_output_width(shape));
    }
}

void cpu_delta_rule(Device *device, const DeviceStep *step, const DeltaNet *layer, void *output) {
    const Step *host = step->host;
    Scanning scanning = {host, layer, output, .wave = 0};
    int32_t last_wave = 0;
    for (int32_t i = host->decode_count; i < host->span_count; i++) {
        last_wave = MAX(last_wave, host->spans[i].wave);
    }
    for (; scanning.wave <= last_wave; scanning.wave++) {
        thread_pool_run(device->pool, (int64_t)host->span_count * layer->shape.key_heads, scan_span,
                        &scanning);
    }
}
