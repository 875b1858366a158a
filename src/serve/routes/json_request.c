#include "json_request.h"

#include "llmbatch/base/log.h"
#include "llmbatch/base/thread.h"

/* Parsed, a body may take fifty times its bytes, so those past this size take turns. */
static const size_t large_body_bytes = 1 * MIB;
static pthread_mutex_t large_body_lock = PTHREAD_MUTEX_INITIALIZER;

/* They only steer a token that is never drawn, or label the request. */
static const char *const harmless_members[] = {"model",
                                               "temperature",
                                               "top_p",
                                               "top_k",
                                               "min_p",
                                               "presence_penalty",
                                               "frequency_penalty",
                                               "repetition_penalty",
                                               "seed",
                                               "stop",
                                               "stop_token_ids",
                                               "ignore_eos",
                                               "detokenize",
                                               "skip_special_tokens",
                                               "spaces_between_special_tokens",
                                               "add_special_tokens",
                                               "user",
                                               "request_id",
                                               "rid",
                                               "priority",
                                               NULL};

static bool check_model(const Service *service, const json_t *body, Refusal *refusal) {
    const json_t *model = json_member(body, "model");
    if (!model || text_equal(json_text(model), text_of(service->model_name))) {
        return true;
    }
    refusal->status = HTTP_NOT_FOUND;
    return FAIL(&refusal->error,
                "the model here is '%s', not '%.200s'; --served-model-name gives it another name",
                service->model_name, json_text(model).data);
}

bool json_request_read(const Service *service, Text body, JsonReader *read, Request *request,
                       Refusal *refusal) {
    bool is_large = body.size > large_body_bytes;
    if (is_large) {
        mutex_lock(&large_body_lock);
    }
    json_error_t syntax;
    json_t *object = json_loadb(body.data, body.size, JSON_REJECT_DUPLICATES, &syntax);
    bool ok = json_is_object(object)
                  ? check_model(service, object, refusal) && read(service, object, request, refusal)
                  : FAIL(&refusal->error, "the body is no JSON object: %s",
                         object ? "it is an array" : syntax.text);
    json_decref(object);
    if (is_large) {
        mutex_unlock(&large_body_lock);
    }
    return ok;
}

static bool is_among(const char *name, const char *const *names) {
    while (*names && strcmp(*names, name) != 0) {
        names++;
    }
    return *names != NULL;
}

static bool is_off(const char *name, const json_t *value) {
    double neutral = strcmp(name, "n") == 0 ? 1 : 0;
    return json_is_null(value) || json_is_false(value) ||
           (json_is_number(value) && json_number_value(value) == neutral);
}

static void warn_of_temperature(const json_t *temperature) {
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    double value = json_number_value(temperature);
    if (value > 0 && value != 1 && !atomic_flag_test_and_set(&has_warned)) {
        log_warning("a request has temperature %g. As in vLLM, a prompt's logprobs are at "
                    "temperature 1 all the same",
                    value);
    }
}

bool json_request_check_members(json_t *object, const char *const *read, Error *error) {
    if (object && !json_is_object(object)) {
        return FAIL(error, "sampling_params must be an object");
    }
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (object, name, value) {
        if (!is_among(name, read) && !is_among(name, harmless_members) && !is_off(name, value)) {
            return FAIL(error, "'%.200s' is not supported: this server only scores token ids",
                        name);
        }
    }
    warn_of_temperature(json_member(object, "temperature"));
    return true;
}

bool json_request_check_scoring(const json_t *object, const char *name, int64_t most,
                                Error *error) {
    const json_t *value = json_member(object, name);
    int64_t count = 0;
    return !value || json_whole_number(value, 0, most, &count) ||
           FAIL(error, "%s must be %s: this server only scores", name, most > 0 ? "0 or 1" : "0");
}

bool json_request_add_row(const Service *service, const json_t *tokens, const char *name,
                          int64_t start, int32_t top_count, Request *request, Refusal *refusal) {
    Error *error = &refusal->error;
    if (!json_is_array(tokens)) {
        return FAIL(error, "%s must be a list of token ids; this server has no tokenizer", name);
    }
    Row *row =
        protocol_add_row(service, request, (int64_t)json_array_size(tokens), top_count, refusal);
    if (!row) {
        return false;
    }
    for (int32_t position = 0; position < row->shape.token_count; position++) {
        int64_t id = 0;
        if (!json_whole_number(json_array_get(tokens, (size_t)position), INT64_MIN, INT64_MAX,
                               &id)) {
            return FAIL(error, "token %d of row %zu in %s is no whole number", position,
                        request->rows.count - 1, name);
        }
        if (!protocol_set_token(service, request, position, id, error)) {
            return false;
        }
        row->is_target[position] = position > start;
        row->shape.target_count += position > start;
    }
    return true;
}
