#include "row_steering.h"

/* A record's own stand in place of --stop-token-ids. */
static const TokenList *chosen_stop_tokens(const Teacher *teacher, const Example *example) {
    return example->has_stop_tokens ? &example->stop_tokens : &teacher->stop_tokens;
}

static bool has_token(const TokenList *list, int32_t token) {
    for (size_t i = 0; i < list->count; i++) {
        if (list->items[i] == token) {
            return true;
        }
    }
    return false;
}

bool row_has_stop_tokens(const Teacher *teacher, const Example *example) {
    return chosen_stop_tokens(teacher, example)->count > 0 ||
           (!teacher->ignores_end_tokens && teacher->end_tokens.count > 0);
}

bool row_stops_at(const Teacher *teacher, const Example *example, int32_t token) {
    return has_token(chosen_stop_tokens(teacher, example), token) ||
           (!teacher->ignores_end_tokens && has_token(&teacher->end_tokens, token));
}

static void ban(Steering *steering, const TokenList *tokens, int32_t vocab_size) {
    for (size_t i = 0; i < tokens->count; i++) {
        if (tokens->items[i] >= 0 && tokens->items[i] < vocab_size) {
            ARRAY_PUSH(&steering->banned, tokens->items[i]);
        }
    }
}

Steering *row_steering_create(const Teacher *teacher, const Example *example) {
    const GenerationSettings *settings = &example->generation;
    bool has_budget = settings->thinking_budget != NO_THINKING_BUDGET;
    bool steers = settings->repetition_penalty != 1 || settings->frequency_penalty != 0 ||
                  settings->presence_penalty != 0 || settings->min_tokens > 0 || has_budget ||
                  example->biases.count > 0;
    if (example->task != TASK_GENERATE || !steers) {
        return NULL;
    }
    Steering *steering = NEW(Steering);
    *steering = (Steering){.penalties = {.repetition = (float)settings->repetition_penalty,
                                         .frequency = (float)settings->frequency_penalty,
                                         .presence = (float)settings->presence_penalty},
                           .min_tokens = (int32_t)settings->min_tokens,
                           .think_marks = has_budget ? teacher->think_marks : NULL,
                           .thinking_budget = (int32_t)settings->thinking_budget};
    for (size_t i = 0; i < example->biases.count; i++) {
        TokenBias bias = example->biases.items[i];
        ARRAY_PUSH(&steering->biases, (LogitBias){bias.id, bias.bias});
    }
    if (settings->min_tokens > 0) {
        /* As in vLLM, also the end tokens that --ignore-eos would pass over. */
        ban(steering, &teacher->end_tokens, teacher->vocab_size);
        ban(steering, chosen_stop_tokens(teacher, example), teacher->vocab_size);
    }
    return steering;
}

void row_steering_free(Steering *steering) {
    if (steering) {
        free(steering->biases.items);
        free(steering->banned.items);
        free(steering);
    }
}
