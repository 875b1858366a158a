/* The compact route. Both bodies are safetensors files, with the names of a part's datasets. */
#include <endian.h>
#include <inttypes.h>

#include "llmbatch/base/json.h"
#include "llmbatch/model/checkpoint.h"
#include "protocol.h"

/* A request's header names a few tensors; a longer one would only cost memory to parse. */
enum { MAX_HEADER_BYTES = 1 << 16 };
enum { TARGETS_IN_A_PIECE = 64 };

typedef enum {
    GIVEN_IDS,
    GIVEN_TOKEN_START,
    GIVEN_POSITION,
    GIVEN_TARGET_START,
    GIVEN_QUERY_IDS
} GivenTensor;

static const char *const given_names[] = {"input_ids", "token_start", "position", "target_start",
                                          "query_ids"};

/* Those of four bytes come first, so that each is aligned. */
static const struct {
    const char *name;
    ScoreColumn column;
    bool is_matrix;
} reply_tensors[] = {
    {"logprob", SCORE_LOGPROB, false},
    {"entropy", SCORE_ENTROPY, false},
    {"tail_logprob", SCORE_TAIL_LOGPROB, false},
    {"log_normalizer", SCORE_LOG_NORMALIZER, true},
    {"top_ids", SCORE_TOP_IDS, true},
    {"top_logprobs", SCORE_TOP_LOGPROBS, true},
    {"query_logprobs", SCORE_QUERY_LOGPROBS, true},
};

static int64_t element(const Tensor *tensor, int64_t index) {
    int32_t value = 0;
    memcpy(&value, tensor->bytes.data + index * (int64_t)sizeof value, sizeof value);
    return value;
}

static bool sort_tensors(const TensorList *tensors, const Tensor **given, Error *error) {
    for (size_t i = 0; i < tensors->count; i++) {
        const Tensor *tensor = &tensors->items[i];
        size_t which = 0;
        while (which < COUNT_OF(given_names) && strcmp(given_names[which], tensor->name) != 0) {
            which++;
        }
        if (which == COUNT_OF(given_names)) {
            return FAIL(error, "the tensor '%.200s' is unknown", tensor->name);
        }
        given[which] = tensor;
    }
    for (size_t which = 0; which < GIVEN_QUERY_IDS; which++) {
        const Tensor *tensor = given[which];
        if (!tensor || tensor->rank != 1 || strcmp(tensor->type_name, "I32") != 0) {
            return FAIL(error, "%s must be given, as I32 in one dimension", given_names[which]);
        }
    }
    return true;
}

static bool check_starts(const Tensor *starts, int64_t row_count, const Tensor *all, Error *error) {
    bool ok = row_count > 0 && starts->shape[0] == row_count + 1 && element(starts, 0) == 0 &&
              element(starts, row_count) == all->shape[0];
    for (int64_t row = 0; ok && row < row_count; row++) {
        ok = element(starts, row) <= element(starts, row + 1);
    }
    return ok || FAIL(error,
                      "%s must rise from 0 to the length of %s, with an entry for each of one or "
                      "more rows and one for their end",
                      starts->name, all->name);
}

static bool check_query_ids(const Service *service, const Tensor *ids, int64_t target_count,
                            Error *error) {
    if (ids->rank != 2 || ids->shape[0] != target_count || strcmp(ids->type_name, "I32") != 0) {
        return FAIL(error, "query_ids must be I32, with a row for each target");
    }
    if (ids->shape[1] > service->report.query_count) {
        return FAIL(error,
                    "query_ids has %" PRId64 " ids a target, and the server has --query-ids %d",
                    ids->shape[1], service->report.query_count);
    }
    for (int64_t i = 0; i < target_count * ids->shape[1]; i++) {
        int64_t id = element(ids, i);
        if (id < NO_TOKEN || id >= service->vocab_size) {
            return FAIL(error,
                        "query_ids has %" PRId64
                        ", and the model's ids are 0 to %d; -1 asks for none",
                        id, service->vocab_size - 1);
        }
    }
    return true;
}

static void take_query_ids(const Tensor *ids, int64_t first_target, Row *row) {
    int64_t width = ids->shape[1];
    size_t count = (size_t)(row->shape.target_count * width);
    const char *first = ids->bytes.data + (size_t)(first_target * width) * sizeof(int32_t);
    row->shape.query_count = (int32_t)width;
    row->query_ids = (TokenList){duplicate(first, count * sizeof(int32_t)), count, count};
}

static bool read_row(const Service *service, const Tensor *const *given, int64_t index,
                     Request *request, Refusal *refusal) {
    int64_t first_token = element(given[GIVEN_TOKEN_START], index);
    int64_t token_count = element(given[GIVEN_TOKEN_START], index + 1) - first_token;
    Row *row = protocol_add_row(service, request, token_count, service->report.top_count, refusal);
    bool ok = row != NULL;
    for (int32_t position = 0; ok && position < token_count; position++) {
        int64_t id = element(given[GIVEN_IDS], first_token + position);
        ok = protocol_set_token(service, request, position, id, &refusal->error);
    }
    int64_t first_target = element(given[GIVEN_TARGET_START], index);
    int64_t end = element(given[GIVEN_TARGET_START], index + 1);
    int64_t before = 0;
    for (int64_t target = first_target; ok && target < end; target++) {
        int64_t position = element(given[GIVEN_POSITION], target);
        if (position <= before || position >= token_count) {
            return FAIL(&refusal->error,
                        "row %" PRId64 " has a target at %" PRId64
                        ", and its positions must rise from 1 to at most %" PRId64,
                        index, position, token_count - 1);
        }
        row->is_target[position] = true;
        row->shape.target_count++;
        before = position;
    }
    if (ok && given[GIVEN_QUERY_IDS]) {
        take_query_ids(given[GIVEN_QUERY_IDS], first_target, row);
    }
    return ok;
}

static bool parse(Text body, TensorList *tensors, Error *error) {
    uint64_t header_bytes = 0;
    memcpy(&header_bytes, body.data, MIN(body.size, sizeof header_bytes));
    Text header;
    return ((le64toh(header_bytes) <= MAX_HEADER_BYTES ||
             FAIL(error, "its header would have more than %d bytes", MAX_HEADER_BYTES)) &&
            safetensors_parse(body, tensors, &header, error)) ||
           FAIL_WITHIN(error, "the body is no safetensors file");
}

static bool read_tensors(const Service *service, Text body, Request *request, Refusal *refusal) {
    Error *error = &refusal->error;
    TensorList tensors = {0};
    const Tensor *given[COUNT_OF(given_names)] = {0};
    bool ok = parse(body, &tensors, error) && sort_tensors(&tensors, given, error);
    int64_t row_count = ok ? given[GIVEN_TOKEN_START]->shape[0] - 1 : 0;
    ok = ok && check_starts(given[GIVEN_TOKEN_START], row_count, given[GIVEN_IDS], error) &&
         check_starts(given[GIVEN_TARGET_START], row_count, given[GIVEN_POSITION], error) &&
         (!given[GIVEN_QUERY_IDS] ||
          check_query_ids(service, given[GIVEN_QUERY_IDS], given[GIVEN_POSITION]->shape[0], error));
    for (int64_t row = 0; ok && row < row_count; row++) {
        ok = read_row(service, given, row, request, refusal);
    }
    for (size_t i = 0; i < tensors.count; i++) {
        free(tensors.items[i].name);
    }
    free(tensors.items);
    return ok;
}

static bool is_narrowed(const Service *service, ScoreColumn column) {
    return (column == SCORE_TOP_LOGPROBS || column == SCORE_QUERY_LOGPROBS) &&
           service->stored_type == TYPE_FLOAT16;
}

static json_t *describe_teacher(const Service *service) {
    const Temperatures *temperatures = &service->report.temperatures;
    Buffer list = {0};
    for (int32_t i = 0; i < temperatures->count; i++) {
        buffer_printf(&list, "%s%.17g", i > 0 ? "," : "", temperatures->values[i]);
    }
    json_t *metadata = json_object();
    json_put(metadata, "model_hash", json_sprintf("%016" PRIx64, service->model_hash));
    json_put(metadata, "vocab_size", json_sprintf("%d", service->vocab_size));
    if (service->tokenizer_size > 0) {
        json_put(metadata, "tokenizer_size", json_sprintf("%d", service->tokenizer_size));
        json_put(metadata, "tokenizer_vocabulary",
                 json_sprintf("%016" PRIx64, service->vocabulary_hash));
    }
    json_put(metadata, "kd_temperatures", json_string(buffer_text(&list).data));
    buffer_free(&list);
    return metadata;
}

static void write_header(const Service *service, const Request *request, Buffer *to) {
    json_int_t targets = 0;
    for (size_t i = 0; i < request->rows.count; i++) {
        targets += request->rows.items[i].shape.target_count;
    }
    json_t *header = json_object();
    json_put(header, "__metadata__", describe_teacher(service));
    json_int_t start = 0;
    for (size_t i = 0; i < COUNT_OF(reply_tensors); i++) {
        ScoreColumn column = reply_tensors[i].column;
        json_int_t width = score_width(request->rows.items[0].shape, column);
        bool is_half = is_narrowed(service, column);
        const char *float_type = is_half ? "F16" : "F32";
        json_int_t end = start + targets * width * (is_half ? SCORE_BYTES / 2 : SCORE_BYTES);
        if (width > 0) {
            json_t *shape = json_pack(reply_tensors[i].is_matrix ? "[II]" : "[I]", targets, width);
            json_put(header, reply_tensors[i].name,
                     json_pack("{s:s, s:o, s:[II]}", "dtype",
                               column == SCORE_TOP_IDS ? "I32" : float_type, "shape", shape,
                               "data_offsets", start, end));
        }
        start = end;
    }
    Buffer text = {0};
    json_write(&text, header, JSON_COMPACT);
    json_decref(header);
    uint64_t size = 0;
    while (text.size % sizeof size != 0) {
        buffer_append(&text, " ", 1);
    }
    size = htole64(text.size);
    buffer_append(to, &size, sizeof size);
    buffer_append_text(to, buffer_text(&text));
    buffer_free(&text);
}

static bool write_tensors(const Service *service, const Request *request, ReplyCursor *cursor,
                          Buffer *to) {
    if (!cursor->has_begun) {
        cursor->has_begun = true;
        write_header(service, request, to);
    }
    const Row *row = &request->rows.items[cursor->row];
    ScoreColumn column = reply_tensors[cursor->column].column;
    int32_t targets = MIN(row->shape.target_count - cursor->entry, TARGETS_IN_A_PIECE);
    size_t count = (size_t)targets * (size_t)score_width(row->shape, column);
    if (count > 0 && is_narrowed(service, column)) {
        numbers_from_float(buffer_extend(to, count * SCORE_BYTES / 2), TYPE_FLOAT16,
                           row_scores(row, column, cursor->entry), count);
    } else if (count > 0) {
        buffer_append(to, row_scores(row, column, cursor->entry), count * SCORE_BYTES);
    }
    cursor->entry += targets;
    if (cursor->entry == row->shape.target_count) {
        cursor->entry = 0;
        cursor->row = (cursor->row + 1) % request->rows.count;
        cursor->column += cursor->row == 0;
    }
    return cursor->column < COUNT_OF(reply_tensors);
}

const Protocol tensor_protocol = {"application/octet-stream", read_tensors, write_tensors};
