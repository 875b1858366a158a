#include "token_ids.h"

#include "decode.h"

enum { IGNORED_LABEL = -100 };

typedef struct {
    size_t start, end;
} IndexRange;

static bool check_one_for_each_id(const Fields *fields, Field field, size_t count, Error *reason) {
    const json_t *list = fields_peek(fields, field);
    if (list && !json_is_array(list)) {
        return fields_refuse(fields, field, "a list with a number for each token", reason);
    }
    return !list || json_array_size(list) == count ||
           FAIL(reason, "\"%s\" has %zu entries, but \"%s\" has %zu", fields_name(fields, field),
                json_array_size(list), fields_name(fields, fields->shape), count);
}

static bool mask_is(const json_t *mask, size_t index, int64_t wanted) {
    const json_t *entry = json_array_get(mask, index);
    int64_t number = 0;
    return json_is_boolean(entry) ? json_is_true(entry) == wanted
                                  : json_whole_number(entry, wanted, wanted, &number);
}

/* A mask that marks padding stays in `extra`, where it tells how the positions have moved. */
static bool drop_padding(Fields *fields, IndexRange *kept, Error *reason) {
    const json_t *mask = fields_peek(fields, FIELD_ATTENTION_MASK);
    if (!check_one_for_each_id(fields, FIELD_ATTENTION_MASK, kept->end, reason)) {
        return false;
    }
    while (kept->start < kept->end && mask_is(mask, kept->start, 0)) {
        kept->start++;
    }
    while (kept->start < kept->end && mask_is(mask, kept->end - 1, 0)) {
        kept->end--;
    }
    for (size_t i = kept->start; mask && i < kept->end; i++) {
        if (!mask_is(mask, i, 1)) {
            return FAIL(
                reason,
                "%s[%zu] is %s, but the mask must be 1, with 0 only for padding at the "
                "ends; give packed sequences a record each, or position_ids and --split-packed",
                fields_name(fields, FIELD_ATTENTION_MASK), i,
                record_excerpt(json_array_get(mask, i)).text);
        }
    }
    bool is_padded = kept->end - kept->start < json_array_size(mask);
    fields->fate[FIELD_ATTENTION_MASK] = is_padded ? FATE_KEPT : FATE_USED;
    return true;
}

/* Labels that differ from the ids are shifted ones, which would put every target one off. */
static bool mark_labels(Fields *fields, IndexRange kept, Example *example, Error *reason) {
    const json_t *labels = fields_take(fields, FIELD_LABELS);
    for (size_t i = kept.start; i < kept.end; i++) {
        const json_t *label = json_array_get(labels, i);
        int32_t id = example->tokens.items[i - kept.start];
        int64_t number = id;
        if (labels && !json_whole_number(label, id, id, &number) &&
            !json_whole_number(label, IGNORED_LABEL, IGNORED_LABEL, &number)) {
            return FAIL(reason,
                        "%s[%zu] is %s, but must be -100 or the token at that place, %d; labels "
                        "must not be shifted",
                        fields_name(fields, FIELD_LABELS), i, record_excerpt(label).text, id);
        }
        example->is_target[i - kept.start] = number == id;
    }
    return true;
}

/* As in TRL, a token is a target only if every mask has it. */
static bool apply_mask(Fields *fields, Field field, IndexRange kept, Example *example,
                       Error *reason) {
    const json_t *mask = fields_take(fields, field);
    for (size_t i = kept.start; mask && i < kept.end; i++) {
        if (mask_is(mask, i, 0)) {
            example->is_target[i - kept.start] = false;
        } else if (!mask_is(mask, i, 1)) {
            return FAIL(reason, "%s[%zu] is %s, but must be 0 or 1", fields_name(fields, field), i,
                        record_excerpt(json_array_get(mask, i)).text);
        }
    }
    return true;
}

static bool mark_targets(Fields *fields, size_t count, IndexRange kept, Example *example,
                         Error *reason) {
    return check_one_for_each_id(fields, FIELD_LABELS, count, reason) &&
           check_one_for_each_id(fields, FIELD_COMPLETION_MASK, count, reason) &&
           check_one_for_each_id(fields, FIELD_ASSISTANT_MASKS, count, reason) &&
           mark_labels(fields, kept, example, reason) &&
           apply_mask(fields, FIELD_COMPLETION_MASK, kept, example, reason) &&
           apply_mask(fields, FIELD_ASSISTANT_MASKS, kept, example, reason);
}

/* As in Transformers, a sequence ends wherever the next position is not one more. */
static bool find_sequences_by_position(Fields *fields, IndexRange kept, Example *example,
                                       Error *reason) {
    const json_t *positions = fields_take(fields, FIELD_POSITION_IDS);
    int64_t expected = -1;
    for (size_t i = kept.start; i < kept.end; i++) {
        int64_t position = 0;
        if (!json_whole_number(json_array_get(positions, i), 0, INT32_MAX, &position)) {
            return FAIL(reason, "%s[%zu] is %s, but positions are whole numbers from 0",
                        fields_name(fields, FIELD_POSITION_IDS), i,
                        record_excerpt(json_array_get(positions, i)).text);
        }
        if (position != expected) {
            ARRAY_PUSH(&example->rows, (ExampleRow){.start = (int64_t)(i - kept.start)});
        }
        example->rows.items[example->rows.count - 1].length++;
        expected = position + 1;
    }
    return true;
}

/* TRL's packing stores these, and makes the positions of them. */
static bool find_sequences_by_length(Fields *fields, Example *example, Error *reason) {
    const json_t *lengths = fields_take(fields, FIELD_SEQ_LENGTHS);
    int64_t count = (int64_t)example->tokens.count;
    int64_t start = 0;
    int64_t length = 0;
    size_t i = 0;
    for (; json_whole_number(json_array_get(lengths, i), 1, count - start, &length); i++) {
        ARRAY_PUSH(&example->rows, (ExampleRow){.start = start, .length = (int32_t)length});
        start += length;
    }
    return (i == json_array_size(lengths) && start == count) ||
           fields_refuse(fields, FIELD_SEQ_LENGTHS, "a list of lengths that add up to the tokens",
                         reason);
}

static bool find_sequences(Fields *fields, size_t count, IndexRange kept, Example *example,
                           Error *reason) {
    if (fields_prefer(fields, FIELD_POSITION_IDS, FIELD_SEQ_LENGTHS) == FIELD_SEQ_LENGTHS) {
        return find_sequences_by_length(fields, example, reason);
    }
    fields->fate[FIELD_SEQ_LENGTHS] = FATE_KEPT;
    return !fields_peek(fields, FIELD_POSITION_IDS) ||
           (check_one_for_each_id(fields, FIELD_POSITION_IDS, count, reason) &&
            find_sequences_by_position(fields, kept, example, reason));
}

bool token_ids_read(Fields *fields, const ExampleRules *rules, Example *example, Error *reason) {
    const int32_t vocab_size = rules->vocab_size;
    const json_t *ids = fields_take(fields, fields->shape);
    if (!json_is_array(ids)) {
        return fields_refuse(fields, fields->shape, "a list of token ids", reason);
    }
    IndexRange kept = {0, json_array_size(ids)};
    if (!drop_padding(fields, &kept, reason)) {
        return false;
    }
    ARRAY_RESERVE(&example->tokens, kept.end - kept.start);
    for (size_t i = kept.start; i < kept.end; i++) {
        int64_t id = 0;
        if (!json_whole_number(json_array_get(ids, i), 0, vocab_size - 1, &id)) {
            return FAIL(reason, "%s[%zu] is %s, but token ids are whole numbers from 0 to %d",
                        fields_name(fields, fields->shape), i,
                        record_excerpt(json_array_get(ids, i)).text, vocab_size - 1);
        }
        ARRAY_PUSH(&example->tokens, (int32_t)id);
    }
    example->is_target = NEW_ARRAY(bool, example->tokens.count);
    return fields->shape != FIELD_INPUT_IDS ||
           (mark_targets(fields, json_array_size(ids), kept, example, reason) &&
            (!rules->split_packed ||
             find_sequences(fields, json_array_size(ids), kept, example, reason)));
}
