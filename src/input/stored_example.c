#include "stored_example.h"

#include "llmbatch/input/stored_row.h"
#include "query_ids.h"

#define SOURCE_KEY "llmbatch_source"

static int32_t number_at(const char *numbers, int64_t index) {
    int32_t number = 0;
    memcpy(&number, numbers + index * (int64_t)sizeof number, sizeof number);
    return number;
}

static bool read_tokens(const ExampleRules *rules, const char *tokens, int32_t count,
                        Example *example, Error *reason) {
    ARRAY_RESERVE(&example->tokens, (size_t)count);
    for (int32_t i = 0; i < count; i++) {
        int32_t id = number_at(tokens, i);
        if (id >= rules->vocab_size) {
            return FAIL(reason, "token %d is the id %d, but this model has only %d tokens", i, id,
                        rules->vocab_size);
        }
        ARRAY_PUSH(&example->tokens, id);
    }
    return true;
}

/* A student's head may be padded further than the teacher's. Those ids are no tokens. */
static bool read_query_ids(const ExampleRules *rules, const StoredRowHead *head,
                           const char *positions, Example *example, Error *reason) {
    const int64_t width = rules->query_count;
    const int64_t targets = rules->target_all ? head->token_count - 1 : head->target_count;
    if (!query_ids_allocate(rules, targets, example, reason)) {
        return false;
    }
    for (int64_t target = 0; target < head->target_count; target++) {
        int64_t place = rules->target_all ? number_at(positions, target) - 1 : target;
        for (int64_t i = 0; i < width; i++) {
            int32_t id = number_at(positions, head->target_count + target * width + i);
            example->query_ids[place * width + i] = id < rules->vocab_size ? id : -1;
        }
    }
    return true;
}

static json_t *take_member(json_t *object, const char *key) {
    json_t *member = json_incref(json_member(object, key));
    (void)json_object_del(object, key); /* it may be absent */
    return member;
}

/* The id and the extra fields go on as they are. All else of the line describes the source. */
static bool read_details(const StoredRowHead *head, const char *line, Example *example,
                         Error *reason) {
    json_error_t syntax;
    json_t *details = json_loadb(line, (size_t)head->json_bytes, JSON_ALLOW_NUL, &syntax);
    if (!json_is_object(json_member(details, "extra"))) {
        json_decref(details);
        return FAIL(reason, "the row's line of rows/json is damaged");
    }
    example->id = take_member(details, "id");
    example->extra = take_member(details, "extra");
    json_t *source = json_object();
    json_put(source, "job_id", json_string_lossy((Text){head->job_id, sizeof head->job_id}));
    json_put(source, "record", json_integer(head->record));
    json_put(source, "sample", json_integer(head->sample));
    REQUIRE(json_object_update_missing(source, details) == 0);
    json_decref(details);
    json_t *earlier = take_member(example->extra, SOURCE_KEY);
    if (earlier) {
        json_put(source, SOURCE_KEY, earlier);
    }
    json_put(example->extra, SOURCE_KEY, source);
    return true;
}

bool stored_example_read(const ExampleRules *rules, Text record, Example *example, Error *reason) {
    if (rules->task == TASK_GENERATE || rules->regenerate) {
        return FAIL(reason, "%s, but the rows of an output folder can only be scored",
                    rules->regenerate ? "--regenerate" : "--task generate");
    }
    StoredRowHead head;
    memcpy(&head, record.data, sizeof head);
    const char *line = record.data + sizeof head;
    const char *tokens = line + head.json_bytes;
    const char *positions = tokens + (size_t)head.token_count * sizeof(int32_t);
    example->task = TASK_SCORE;
    example->shape = "output row";
    example->prompt_length = head.prompt_length;
    example->is_target = NEW_ARRAY(bool, head.token_count);
    for (int32_t target = 0; target < head.target_count; target++) {
        example->is_target[number_at(positions, target)] = true;
    }
    return read_tokens(rules, tokens, head.token_count, example, reason) &&
           read_details(&head, line, example, reason) &&
           (rules->query_count == 0 || read_query_ids(rules, &head, positions, example, reason));
}
