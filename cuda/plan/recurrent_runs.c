#include "recurrent_runs.h"

#include <stdlib.h>

#include "llmbatch/base/error.h"

static bool has_recurrent_layers(const Blueprint *blueprint) {
    for (int32_t i = 0; i < blueprint->shape_count; i++) {
        if (blueprint->shapes[i].kind == SUBLAYER_DELTA_NET) {
            return true;
        }
    }
    return false;
}

static int32_t chunk_count(int32_t tokens) {
    return (int32_t)divide_up(tokens, BLOCK_TOKENS);
}

RecurrentCounts recurrent_counts(const Blueprint *blueprint, const Step *step) {
    RecurrentCounts counts = {.is_needed = has_recurrent_layers(blueprint)};
    for (int32_t i = step->decode_count; counts.is_needed && i < step->span_count; i++) {
        const StepSpan *span = &step->spans[i];
        REQUIRE(span->first_position % BLOCK_TOKENS == 0 && span->wave < MAX_WAVES);
        counts.spans[span->wave]++;
        counts.chunks[span->wave] += chunk_count(span->token_count);
    }
    return counts;
}

RecurrentCounts recurrent_most_counts(const Blueprint *blueprint) {
    const StepLimits *limits = &blueprint->limits;
    return (RecurrentCounts){.is_needed = has_recurrent_layers(blueprint),
                             .spans = {limits->max_spans},
                             .chunks = {chunk_count(limits->max_tokens) + limits->max_spans}};
}

int64_t recurrent_run_count(const RecurrentCounts *counts, int32_t decode_tokens) {
    int64_t count = decode_tokens;
    for (int32_t wave = 0; wave < MAX_WAVES; wave++) {
        count += counts->spans[wave] + counts->chunks[wave];
    }
    return counts->is_needed ? count : 0;
}

static RecurrentRun run_of(const StepSpan *span) {
    return (RecurrentRun){.first_token = span->first_token,
                          .token_count = span->token_count,
                          .source = span->first_position > 0 ? span->from_state : EMPTY_STATE,
                          .destination = span->to_state};
}

static void pack_decode(const Step *step, int32_t decode_tokens, RecurrentRun *runs) {
    for (int32_t token = 0, first = 0; token < step->decode_count; token++) {
        if (token > 0 && step->spans[token].slot == step->spans[first].slot) {
            runs[first].token_count++;
            runs[token] = (RecurrentRun){0};
        } else {
            runs[token] = run_of(&step->spans[token]);
            first = token;
        }
    }
    for (int32_t token = step->decode_count; token < decode_tokens; token++) {
        runs[token] = (RecurrentRun){token, 1, EMPTY_STATE, .destination = EMPTY_STATE};
    }
}

static int compare_longest_first(const void *a, const void *b) {
    return ((const RecurrentRun *)b)->token_count - ((const RecurrentRun *)a)->token_count;
}

/* Returns the end of what it wrote. */
static RecurrentRun *pack_wave(const Step *step, int32_t wave, RecurrentRun *spans) {
    size_t count = 0;
    for (int32_t i = step->decode_count; i < step->span_count; i++) {
        if (step->spans[i].wave == wave) {
            spans[count++] = run_of(&step->spans[i]);
        }
    }
    qsort(spans, count, sizeof *spans, compare_longest_first);
    RecurrentRun *next = spans + count;
    for (const RecurrentRun *span = spans; span < spans + count; span++) {
        for (int32_t chunk = 0; chunk < chunk_count(span->token_count); chunk++, next++) {
            *next = *span;
            next->chunk = chunk;
        }
    }
    return next;
}

void recurrent_pack(const Step *step, int32_t decode_tokens, RecurrentRun *runs) {
    pack_decode(step, decode_tokens, runs);
    runs += decode_tokens;
    for (int32_t wave = 0; wave < MAX_WAVES; wave++) {
        runs = pack_wave(step, wave, runs);
    }
}
