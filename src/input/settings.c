#include "settings.h"

#include <float.h>
#include <inttypes.h>

static bool take_whole(Fields *fields, Field field, int64_t low, int64_t high, const char *wanted,
                       int64_t *setting, Error *reason) {
    const json_t *value = fields_take(fields, field);
    return !value || json_whole_number(value, low, high, setting) ||
           fields_refuse(fields, field, wanted, reason);
}

static bool take_real(Fields *fields, Field field, double low, double high, const char *wanted,
                      double *setting, Error *reason) {
    const json_t *value = fields_take(fields, field);
    if (!value) {
        return true;
    }
    *setting = json_number_value(value);
    return (json_is_number(value) && *setting >= low && *setting <= high) ||
           fields_refuse(fields, field, wanted, reason);
}

bool row_settings_check_stops(const json_t *stops, Error *error) {
    if (json_array_size(stops) > MAX_STOP_STRINGS) {
        return FAIL(error, "there are %zu stop strings, and the limit is %d",
                    json_array_size(stops), MAX_STOP_STRINGS);
    }
    for (size_t i = 0; i < json_array_size(stops); i++) {
        size_t size = json_string_length(json_array_get(stops, i));
        if (size > MAX_STOP_STRING_BYTES) {
            return FAIL(error, "a stop string has %zu bytes, and the limit is %d", size,
                        MAX_STOP_STRING_BYTES);
        }
    }
    return true;
}

static bool take_stop(Fields *fields, const json_t *usual, json_t **stop, Error *reason) {
    json_t *value = fields_take(fields, FIELD_STOP);
    if (!value) {
        *stop = json_deep_copy(usual);
        return true;
    }
    size_t count = json_is_array(value) ? json_array_size(value) : 1;
    *stop = count > 0 ? json_array() : NULL;
    for (size_t i = 0; i < count; i++) {
        json_t *text = json_is_array(value) ? json_array_get(value, i) : value;
        if (json_text(text).size == 0) {
            return fields_refuse(fields, FIELD_STOP, "a non-empty string or a list of them",
                                 reason);
        }
        json_push(*stop, json_incref(text));
    }
    return true;
}

/* The job's --min-tokens gives way to a record's lower max_tokens. */
static bool take_steering(Fields *fields, GenerationSettings *settings, Error *reason) {
    static const char penalty[] = "a number from -2 to 2";
    bool ok =
        take_real(fields, FIELD_PRESENCE_PENALTY, -2, 2, penalty, &settings->presence_penalty,
                  reason) &&
        take_real(fields, FIELD_FREQUENCY_PENALTY, -2, 2, penalty, &settings->frequency_penalty,
                  reason) &&
        take_real(fields, FIELD_REPETITION_PENALTY, 0.01, 100,
                  "a number from 0.01 to 100, where 1 is off", &settings->repetition_penalty,
                  reason) &&
        take_whole(fields, FIELD_MIN_TOKENS, 0, INT32_MAX, "a count of tokens",
                   &settings->min_tokens, reason) &&
        take_whole(fields, FIELD_THINKING_TOKEN_BUDGET, NO_THINKING_BUDGET, INT32_MAX,
                   "a count of tokens, or -1 for no limit", &settings->thinking_budget, reason);
    return ok && (!fields_peek(fields, FIELD_MIN_TOKENS) ||
                  settings->min_tokens <= settings->max_tokens ||
                  FAIL(reason,
                       "\"%s\" is %" PRId64 ", above the %" PRId64 " of max_tokens or --max-tokens",
                       fields_name(fields, FIELD_MIN_TOKENS), settings->min_tokens,
                       settings->max_tokens));
}

bool row_settings_read(Fields *fields, const GenerationSettings *defaults,
                       GenerationSettings *settings, Error *reason) {
    _Static_assert(MAX_COMPLETIONS == 4096, "the message for n gives this limit");
    *settings = *defaults;
    settings->stop = NULL;
    Field length = fields_prefer(fields, FIELD_MAX_COMPLETION_TOKENS, FIELD_MAX_TOKENS);
    bool ok =
        take_whole(fields, length, 1, INT64_MAX, "a whole number of at least 1",
                   &settings->max_tokens, reason) &&
        take_real(fields, FIELD_TEMPERATURE, 0, FLT_MAX, "a number of at least 0",
                  &settings->temperature, reason) &&
        take_real(fields, FIELD_TOP_P, DBL_MIN, 1, "a number above 0 and at most 1",
                  &settings->top_p, reason) &&
        take_real(fields, FIELD_MIN_P, 0, 1, "a number from 0 to 1", &settings->min_p, reason) &&
        take_whole(fields, FIELD_TOP_K, -1, INT32_MAX, "a count of tokens, or 0 or -1 for all",
                   &settings->top_k, reason) &&
        take_whole(fields, FIELD_SEED, INT64_MIN, INT64_MAX, "a whole number of 64 bits",
                   &settings->seed, reason) &&
        take_whole(fields, FIELD_N, 1, MAX_COMPLETIONS, "a whole number from 1 to 4096",
                   &settings->completions, reason) &&
        take_stop(fields, defaults->stop, &settings->stop, reason) &&
        take_steering(fields, settings, reason);
    settings->top_k = MAX(settings->top_k, 0);
    return ok;
}
