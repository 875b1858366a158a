#include "token_settings.h"

#include <ctype.h>
#include <math.h>

#include "decode.h"

/* OpenAI's range, to which vLLM clamps. */
static const double greatest_bias = 100;

static bool read_stop_tokens(Fields *fields, int32_t vocab_size, Example *example, Error *reason) {
    const json_t *ids = fields_take(fields, FIELD_STOP_TOKEN_IDS);
    const char *name = fields_name(fields, FIELD_STOP_TOKEN_IDS);
    if (ids && !json_is_array(ids)) {
        return fields_refuse(fields, FIELD_STOP_TOKEN_IDS, "a list of token ids", reason);
    }
    if (json_array_size(ids) > MAX_STOP_TOKENS) {
        return FAIL(reason, "\"%s\" has %zu ids, and the limit is %d", name, json_array_size(ids),
                    MAX_STOP_TOKENS);
    }
    example->has_stop_tokens = ids != NULL;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        int64_t id = 0;
        if (!json_whole_number(json_array_get(ids, i), 0, vocab_size - 1, &id)) {
            return FAIL(reason, "%s[%zu] is %s, but token ids are whole numbers from 0 to %d", name,
                        i, record_excerpt(json_array_get(ids, i)).text, vocab_size - 1);
        }
        ARRAY_PUSH(&example->stop_tokens, (int32_t)id);
    }
    return true;
}

/* Without a sign or a leading zero, so that no two keys mean one id. */
static bool read_id_key(const char *key, int32_t vocab_size, int32_t *id) {
    char *end = NULL;
    long long number = strtoll(key, &end, 10);
    *id = (int32_t)MIN(MAX(number, 0), vocab_size);
    return isdigit((unsigned char)key[0]) && (key[0] != '0' || !key[1]) && !*end &&
           *id < vocab_size;
}

static int compare_ids(const void *left, const void *right) {
    return ((const TokenBias *)left)->id - ((const TokenBias *)right)->id;
}

static bool read_biases(Fields *fields, int32_t vocab_size, Example *example, Error *reason) {
    json_t *biases = fields_take(fields, FIELD_LOGIT_BIAS);
    /* Writers of Arrow and PHP give an empty object as an empty list. */
    bool is_empty_list = json_is_array(biases) && json_array_size(biases) == 0;
    if (biases && !json_is_object(biases) && !is_empty_list) {
        return fields_refuse(fields, FIELD_LOGIT_BIAS, "an object of numbers by token id", reason);
    }
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (biases, key, value) {
        int32_t id = 0;
        if (json_is_null(value)) {
            continue;
        }
        if (!read_id_key(key, vocab_size, &id) || !json_is_number(value)) {
            json_t *member = json_pack("{sO}", key, value);
            error_set(reason, "\"%s\" has %s, but takes numbers for token ids from 0 to %d",
                      fields_name(fields, FIELD_LOGIT_BIAS), record_excerpt(member).text,
                      vocab_size - 1);
            json_decref(member);
            return false;
        }
        double bias = fmax(fmin(json_number_value(value), greatest_bias), -greatest_bias);
        ARRAY_PUSH(&example->biases, (TokenBias){id, (float)bias});
    }
    if (example->biases.count > 1) {
        qsort(example->biases.items, example->biases.count, sizeof(TokenBias), compare_ids);
    }
    return true;
}

bool token_settings_read(Fields *fields, int32_t vocab_size, Example *example, Error *reason) {
    return read_stop_tokens(fields, vocab_size, example, reason) &&
           read_biases(fields, vocab_size, example, reason);
}
