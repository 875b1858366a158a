/* SGLang's route: [logprob, id, null] for each token from logprob_start_len on. The first of them
 * has null for its logprob. */
#include "json_request.h"
#include "numerals.h"

static bool read_input_ids(const Service *service, json_t *body, Request *request,
                           Refusal *refusal) {
    static const char *const members[] = {"input_ids", "sampling_params", "return_logprob",
                                          "logprob_start_len", NULL};
    static const char *const sampling_members[] = {"max_new_tokens", NULL};
    Error *error = &refusal->error;
    json_t *sampling = json_member(body, "sampling_params");
    const json_t *tokens = json_member(body, "input_ids");
    int64_t last = MAX((int64_t)json_array_size(tokens) - 1, 0);
    int64_t start = 0;
    return json_request_check_members(body, members, error) &&
           json_request_check_members(sampling, sampling_members, error) &&
           json_request_check_scoring(sampling, "max_new_tokens", 0, error) &&
           (json_is_true(json_member(body, "return_logprob")) ||
            FAIL(error, "return_logprob must be true: this server only scores")) &&
           (json_whole_number(json_member(body, "logprob_start_len"), 0, last, &start) ||
            FAIL(error, "logprob_start_len must be given, as a position in input_ids")) &&
           json_request_add_row(service, tokens, "input_ids", start, 0, request, refusal);
}

static bool read_generate(const Service *service, Text body, Request *request, Refusal *refusal) {
    return json_request_read(service, body, read_input_ids, request, refusal);
}

static bool write_generated(const Service *service, const Request *request, ReplyCursor *cursor,
                            Buffer *to) {
    (void)service;
    const Row *row = &request->rows.items[0];
    const int32_t *scored_tokens = row->tokens + row->shape.token_count - row->shape.target_count;
    if (!cursor->has_begun) {
        cursor->has_begun = true;
        buffer_printf(to, "{\"text\":\"\",\"output_ids\":[],\"meta_info\":{");
        buffer_printf(to, "\"finish_reason\":{\"type\":\"length\",\"length\":0},");
        buffer_printf(to, "\"prompt_tokens\":%d,\"completion_tokens\":0,", row->shape.token_count);
        buffer_printf(to, "\"output_token_logprobs\":[],");
        buffer_printf(to, "\"input_token_logprobs\":[[null,%d,null]", scored_tokens[-1]);
    }
    if (cursor->entry == row->shape.target_count) {
        buffer_append_text(to, text_of("]}}"));
        return false;
    }
    const float *logprob = row_scores(row, SCORE_LOGPROB, cursor->entry);
    char entry[16 + 2 * MAX_NUMERAL_BYTES];
    char *at = stpcpy(entry, ",[");
    at = stpcpy(numeral_of_float(at, *logprob), ",");
    at = stpcpy(numeral_of_count(at, (uint32_t)scored_tokens[cursor->entry++]), ",null]");
    buffer_append(to, entry, (size_t)(at - entry));
    return true;
}

const Protocol sglang_generate_protocol = {"application/json", read_generate, write_generated};
