#include "query_ids.h"

#include "decode.h"
#include "llmbatch/base/log.h"

/* Short lists are filled up, so a small record could otherwise take any amount of memory. */
static const int64_t most_query_ids = (int64_t)1 << 27;

bool query_ids_allocate(const ExampleRules *rules, int64_t targets, Example *example,
                        Error *reason) {
    const int64_t count = targets * rules->query_count;
    if (count > most_query_ids) {
        return FAIL(reason, "its targets would have more than %s query ids: lower --query-ids",
                    readable_count(most_query_ids).text);
    }
    example->query_ids = NEW_ARRAY(int32_t, count);
    for (int64_t i = 0; i < count; i++) {
        example->query_ids[i] = -1;
    }
    return true;
}

static bool read_list(const char *name, const json_t *lists, size_t target,
                      const ExampleRules *rules, int32_t *ids, Error *reason) {
    const json_t *list = json_array_get(lists, target);
    if (!json_is_array(list) && !json_is_null(list)) {
        return FAIL(reason, "%s[%zu] is %s, but each target takes a list of ids", name, target,
                    record_excerpt(list).text);
    }
    if (json_array_size(list) > (size_t)rules->query_count) {
        return FAIL(reason, "%s[%zu] has %zu ids, and --query-ids is %d", name, target,
                    json_array_size(list), rules->query_count);
    }
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *value = json_array_get(list, i);
        int64_t id = -1;
        if (!json_whole_number(value, -1, rules->vocab_size - 1, &id)) {
            return FAIL(reason,
                        "%s[%zu][%zu] is %s, but token ids are from 0 to %d, or -1 for none", name,
                        target, i, record_excerpt(value).text, rules->vocab_size - 1);
        }
        ids[i] = (int32_t)id;
    }
    return true;
}

bool query_ids_read(Fields *fields, const ExampleRules *rules, Example *example, Error *reason) {
    if (rules->query_count == 0) {
        return true;
    }
    if (example->task != TASK_SCORE || !fields_peek(fields, FIELD_QUERY_IDS)) {
        record_notes_ignore(&example->notes, "--query-ids");
        return true;
    }
    const json_t *lists = fields_take(fields, FIELD_QUERY_IDS);
    const char *name = fields_name(fields, FIELD_QUERY_IDS);
    if (!json_is_array(lists)) {
        return fields_refuse(fields, FIELD_QUERY_IDS, "a list with a list for each target", reason);
    }
    size_t targets = 0;
    for (size_t i = 0; i < example->tokens.count; i++) {
        targets += example->is_target[i];
    }
    /* Of several sequences, those that lost targets would shift the later ones' lists. */
    bool lost_its_end = example->truncated && example->rows.count == 0;
    if (json_array_size(lists) < targets || (json_array_size(lists) > targets && !lost_its_end)) {
        return FAIL(reason, "\"%s\" has %zu lists for %zu targets; `llmbatch tokenize` shows them",
                    name, json_array_size(lists), targets);
    }
    if (!query_ids_allocate(rules, (int64_t)targets, example, reason)) {
        return false;
    }
    for (size_t target = 0; target < targets; target++) {
        int32_t *ids = example->query_ids + target * (size_t)rules->query_count;
        if (!read_list(name, lists, target, rules, ids, reason)) {
            return false;
        }
    }
    return true;
}
