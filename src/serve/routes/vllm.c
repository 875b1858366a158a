/* vLLM's two routes that give prompt_logprobs: a list with null for the first token, and for each
 * other {"ID": {"logprob": X, "rank": R}, ...}, of that token and the best k. */
#include <time.h>

#include "json_request.h"
#include "numerals.h"

enum { MAX_ENTRY_BYTES = 32 + 3 * MAX_NUMERAL_BYTES };

static bool read_top_count(const Service *service, const json_t *object, int32_t *top_count,
                           Error *error) {
    int64_t count = 0;
    bool ok = json_whole_number(json_member(object, "prompt_logprobs"), 0,
                                service->report.top_count, &count);
    *top_count = (int32_t)count;
    return (ok || FAIL(error, "prompt_logprobs must be given, from 0 to the server's --logprobs %d",
                       service->report.top_count)) &&
           json_request_check_scoring(object, "max_tokens", 1, error);
}

static bool read_prompts(const Service *service, json_t *body, Request *request, Refusal *refusal) {
    static const char *const members[] = {"prompt", "prompt_logprobs", "max_tokens", NULL};
    int32_t top_count = 0;
    bool ok = json_request_check_members(body, members, &refusal->error) &&
              read_top_count(service, body, &top_count, &refusal->error);
    const json_t *prompt = json_member(body, "prompt");
    const json_t *first = json_array_get(prompt, 0);
    bool has_several = json_is_array(first) || json_is_string(first);
    for (size_t i = 0; ok && i < (has_several ? json_array_size(prompt) : 1); i++) {
        ok = json_request_add_row(service, has_several ? json_array_get(prompt, i) : prompt,
                                  "prompt", 0, top_count, request, refusal);
    }
    return ok;
}

static bool read_token_ids(const Service *service, json_t *body, Request *request,
                           Refusal *refusal) {
    static const char *const members[] = {"token_ids", "sampling_params", NULL};
    static const char *const sampling_members[] = {"prompt_logprobs", "max_tokens", NULL};
    json_t *sampling = json_member(body, "sampling_params");
    int32_t top_count = 0;
    return json_request_check_members(body, members, &refusal->error) &&
           json_request_check_members(sampling, sampling_members, &refusal->error) &&
           read_top_count(service, sampling, &top_count, &refusal->error) &&
           json_request_add_row(service, json_member(body, "token_ids"), "token_ids", 0, top_count,
                                request, refusal);
}

static char *write_entry(char *at, char before, int32_t id, float logprob, int32_t rank) {
    *at++ = before;
    *at++ = '"';
    at = stpcpy(numeral_of_count(at, (uint32_t)id), "\":{\"logprob\":");
    at = stpcpy(numeral_of_float(at, logprob), ",\"rank\":");
    return stpcpy(numeral_of_count(at, (uint32_t)rank), "}");
}

/* The row's own token comes first, since some clients take the first entry unseen. */
static void write_target(const Row *row, int32_t target, Buffer *to) {
    int32_t token = row->tokens[target + 1];
    const float *logprob = row_scores(row, SCORE_LOGPROB, target);
    const int32_t *rank = row_scores(row, SCORE_RANK, target);
    const int32_t *top_ids = row_scores(row, SCORE_TOP_IDS, target);
    const float *top_logprobs = row_scores(row, SCORE_TOP_LOGPROBS, target);
    char *at = buffer_extend(to, ((size_t)row->shape.top_count + 2) * MAX_ENTRY_BYTES);
    *at++ = ',';
    at = write_entry(at, '{', token, *logprob, *rank);
    for (int32_t i = 0; i < row->shape.top_count; i++) {
        if (top_ids[i] != token) {
            at = write_entry(at, ',', top_ids[i], top_logprobs[i], i + 1);
        }
    }
    *at++ = '}';
    buffer_truncate(to, (size_t)(at - to->data));
}

/* Writes the list's next element. False after the last, with the list and its object closed. */
static bool write_prompt_logprobs(const Row *row, ReplyCursor *cursor, Buffer *to) {
    if (cursor->entry == 0) {
        buffer_append_text(to, text_of("\"prompt_logprobs\":[null"));
    } else {
        write_target(row, cursor->entry - 1, to);
    }
    if (++cursor->entry < row->shape.token_count) {
        return true;
    }
    buffer_append_text(to, text_of("]}"));
    cursor->entry = 0;
    return false;
}

static uintmax_t next_reply_number(void) {
    static atomic_uintmax_t count;
    return atomic_fetch_add(&count, 1);
}

static void begin_completions(const Service *service, const Request *request, Buffer *to) {
    json_t *model = json_string_lossy(text_of(service->model_name));
    buffer_printf(to, "{\"id\":\"cmpl-%ju\",\"object\":\"text_completion\",\"created\":%jd,",
                  next_reply_number(), (intmax_t)time(NULL));
    buffer_printf(to, "\"usage\":{\"prompt_tokens\":%jd,\"completion_tokens\":0,",
                  (intmax_t)request->token_count);
    buffer_printf(to, "\"total_tokens\":%jd},\"model\":", (intmax_t)request->token_count);
    json_write(to, model, JSON_ENCODE_ANY);
    buffer_printf(to, ",\"choices\":[");
    json_decref(model);
}

static bool write_completions(const Service *service, const Request *request, ReplyCursor *cursor,
                              Buffer *to) {
    if (cursor->row == 0 && cursor->entry == 0) {
        begin_completions(service, request, to);
    }
    if (cursor->entry == 0) {
        buffer_printf(to, "{\"index\":%zu,\"text\":\"\",\"logprobs\":null,", cursor->row);
        buffer_printf(to, "\"finish_reason\":\"length\",");
    }
    if (write_prompt_logprobs(&request->rows.items[cursor->row], cursor, to)) {
        return true;
    }
    bool has_more = ++cursor->row < request->rows.count;
    buffer_append_text(to, text_of(has_more ? "," : "]}"));
    return has_more;
}

static bool write_generated(const Service *service, const Request *request, ReplyCursor *cursor,
                            Buffer *to) {
    (void)service;
    if (cursor->entry == 0) {
        buffer_printf(to, "{\"request_id\":\"generate-%ju\",", next_reply_number());
        buffer_printf(to, "\"choices\":[{\"index\":0,\"logprobs\":null,");
        buffer_printf(to, "\"finish_reason\":\"length\",\"token_ids\":[]}],");
    }
    return write_prompt_logprobs(&request->rows.items[0], cursor, to);
}

static bool read_completions(const Service *service, Text body, Request *request,
                             Refusal *refusal) {
    return json_request_read(service, body, read_prompts, request, refusal);
}

static bool read_generate(const Service *service, Text body, Request *request, Refusal *refusal) {
    return json_request_read(service, body, read_token_ids, request, refusal);
}

const Protocol completions_protocol = {"application/json", read_completions, write_completions};
const Protocol vllm_generate_protocol = {"application/json", read_generate, write_generated};
