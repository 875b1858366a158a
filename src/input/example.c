#include "llmbatch/input/example.h"

#include "decode.h"
#include "llmbatch/base/log.h"
#include "preference.h"
#include "query_ids.h"
#include "rendering.h"
#include "row_cutting.h"
#include "settings.h"
#include "stored_example.h"
#include "token_ids.h"
#include "token_settings.h"
#include "unused_fields.h"

struct ExampleParser {
    const ExampleRules *rules;
    FieldNames names;
    Encoder *encoder; /* NULL without a tokenizer */
    Dialect dialects[2];
    /* Kept from record to record for their memory. */
    Buffer text;
    ByteRangeList sources, answers;
};

static bool check_rules(const ExampleRules *rules, Error *error) {
    if (rules->regenerate && rules->task == TASK_SCORE) {
        return FAIL(error, "--regenerate writes new answers, so it cannot go with --task score");
    }
    if (rules->preference && (rules->regenerate || rules->task == TASK_GENERATE)) {
        return FAIL(error, "--preference scores both answers, so it cannot go with %s",
                    rules->regenerate ? "--regenerate" : "--task generate");
    }
    if (rules->preference && rules->query_count > 0) {
        return FAIL(
            error,
            "--query-ids takes one answer of each record, so it cannot go with --preference");
    }
    if (rules->split_overlap > 0 && !rules->split_long) {
        return FAIL(error, "--split-overlap is that of the windows of --split-long: give both");
    }
    if (rules->split_long && rules->split_overlap >= rules->max_length) {
        return FAIL(error, "--split-overlap must be below --max-model-len, %s",
                    readable_count(rules->max_length).text);
    }
    if (rules->prompts_are_chat && !rules->chat) {
        return FAIL(error, "--chat needs a chat template, and the model has none: give "
                           "--chat-template FILE");
    }
    if (!rules->is_lenient && !row_settings_check_stops(rules->generation.stop, error)) {
        return FAIL_WITHIN(error, "--stop");
    }
    return rules->max_length >= 2 || FAIL(error, "--max-model-len must be at least 2");
}

ExampleParser *example_parser_create(const ExampleRules *rules, Error *error) {
    FieldNames names;
    if (!check_rules(rules, error) || !field_names_init(&names, rules->fields, error)) {
        return NULL;
    }
    ExampleParser *parser = NEW(ExampleParser);
    parser->rules = rules;
    parser->names = names;
    parser->encoder = rules->tokenizer ? encoder_create(rules->tokenizer) : NULL;
    return parser;
}

void example_parser_free(ExampleParser *parser) {
    if (parser) {
        encoder_free(parser->encoder);
        buffer_free(&parser->text);
        free(parser->sources.items);
        free(parser->answers.items);
        free(parser);
    }
}

void example_clear(Example *example) {
    free(example->tokens.items);
    free(example->is_target);
    free(example->rows.items);
    json_decref(example->generation.stop);
    free(example->query_ids);
    free(example->biases.items);
    free(example->stop_tokens.items);
    json_decref(example->id);
    json_decref(example->messages);
    json_decref(example->tools);
    json_decref(example->chat_variables);
    json_decref(example->extra);
    *example = (Example){0};
}

/* Sets the tokens, none of them a target yet. */
static bool encode(ExampleParser *parser, Text text, bool add_special, ByteRangeList *sources,
                   Example *example, Error *reason) {
    if (!encoder_encode(parser->encoder, text, add_special, &example->tokens, sources, reason)) {
        return false;
    }
    for (size_t i = 0; i < example->tokens.count; i++) {
        if (example->tokens.items[i] >= parser->rules->vocab_size) {
            return FAIL(reason, "the tokenizer gives id %d, but the model has only %d tokens",
                        example->tokens.items[i], parser->rules->vocab_size);
        }
    }
    example->is_target = NEW_ARRAY(bool, example->tokens.count);
    return true;
}

/* Marks from the first to the last token that reaches into `answer`, looking from `*next` on, and
 * returns the first. Tokens that the tokenizer added come from no bytes, and reach into nothing. */
static size_t mark_answer(const ByteRangeList *sources, ByteRange answer, size_t *next,
                          bool *is_target) {
    size_t first = sources->count;
    for (size_t i = *next; i < sources->count; i++) {
        ByteRange source = sources->items[i];
        if (source.start < source.end && source.start >= answer.end) {
            break;
        }
        if (MAX(source.start, answer.start) < MIN(source.end, answer.end)) {
            first = MIN(first, i);
            *next = i;
        }
    }
    for (size_t i = first; i <= *next && i < sources->count; i++) {
        is_target[i] = true;
    }
    return first;
}

static void mark_all(Example *example) {
    for (size_t i = 0; i < example->tokens.count; i++) {
        example->is_target[i] = true;
    }
}

/* For a row with a prompt, which may have an answer. */
static bool choose_task(const ExampleRules *rules, bool has_answer, Example *example,
                        Error *reason) {
    if (has_answer && rules->task == TASK_GENERATE) {
        return FAIL(reason, "--task generate, but the record has an answer already: --regenerate "
                            "sets it aside");
    }
    example->task = has_answer || rules->task == TASK_SCORE ? TASK_SCORE : TASK_GENERATE;
    return true;
}

static bool choose_scoring(const ExampleRules *rules, const Fields *fields, Example *example,
                           Error *reason) {
    const char *name = fields_name(fields, fields->shape);
    example->task = TASK_SCORE;
    return rules->task != TASK_GENERATE ||
           FAIL(reason, "--task generate, but \"%s\" is for scoring: --field %s=%s continues it",
                name, fields->shape == FIELD_TEXT ? "prompt" : "prompt_token_ids", name);
}

static bool read_ids(const ExampleRules *rules, Fields *fields, Example *example, Error *reason) {
    bool is_prompt = fields->shape != FIELD_INPUT_IDS;
    example->shape = is_prompt ? "prompt_token_ids" : "input_ids";
    return (is_prompt ? choose_task(rules, false, example, reason)
                      : choose_scoring(rules, fields, example, reason)) &&
           token_ids_read(fields, rules, example, reason);
}

static bool read_text(ExampleParser *parser, Fields *fields, Example *example, Error *reason) {
    Text text;
    example->shape = "text";
    if (!choose_scoring(parser->rules, fields, example, reason) ||
        !fields_take_text(fields, FIELD_TEXT, &text, reason) ||
        !encode(parser, text, true, NULL, example, reason)) {
        return false;
    }
    mark_all(example);
    return true;
}

static bool read_raw_prompt(ExampleParser *parser, Fields *fields, Example *example,
                            Error *reason) {
    Field answer_field = fields_find_answer(fields, parser->rules->task);
    bool has_answer = answer_field < FIELD_COUNT && !parser->rules->regenerate;
    if (answer_field < FIELD_COUNT && !has_answer) {
        fields->fate[answer_field] = FATE_KEPT;
    }
    Text prompt = json_text(fields_take(fields, FIELD_PROMPT));
    example->shape = has_answer ? "prompt+completion" : "prompt";
    if (!choose_task(parser->rules, has_answer, example, reason)) {
        return false;
    }
    if (!has_answer) {
        example->raw_prompt = example->task == TASK_GENERATE;
        return encode(parser, prompt, true, NULL, example, reason);
    }
    Text completion;
    if (!fields_take_text(fields, answer_field, &completion, reason)) {
        return false;
    }
    buffer_truncate(&parser->text, 0);
    buffer_append_text(&parser->text, prompt);
    buffer_append_text(&parser->text, completion);
    if (!encode(parser, buffer_text(&parser->text), true, &parser->sources, example, reason)) {
        return false;
    }
    size_t next = 0;
    ByteRange answer = {prompt.size, parser->text.size};
    example->prompt_length =
        (int32_t)mark_answer(&parser->sources, answer, &next, example->is_target);
    return true;
}

/* A template writes the special tokens itself, so the tokenizer adds none. */
static bool encode_chat_to_score(ExampleParser *parser, const Conversation *chat, Example *example,
                                 Error *reason) {
    const ByteRangeList *answers = &parser->answers;
    if (!rendering_with_answers(chat, &parser->text, &parser->answers, reason) ||
        !encode(parser, buffer_text(&parser->text), false, &parser->sources, example, reason)) {
        return false;
    }
    size_t next = 0;
    for (size_t i = 0; i < answers->count; i++) {
        size_t first = mark_answer(&parser->sources, answers->items[i], &next, example->is_target);
        if (i == 0 || chat->completion_turn == 0) {
            example->prompt_length = (int32_t)first;
        }
    }
    return true;
}

static bool encode_chat_prompt(ExampleParser *parser, const Conversation *chat, Example *example,
                               Error *reason) {
    if (!rendering_of_prompt(chat, &parser->text, reason)) {
        return false;
    }
    /* So that apply_chat_template() makes this prompt of what is stored. */
    example->continues_turn = chat->ending == ENDING_OPEN_TURN;
    if (example->continues_turn) {
        json_put(chat->variables, "continue_final_message", json_true());
    }
    example->messages = json_incref(chat->messages);
    example->tools = json_incref(chat->tools);
    example->chat_variables =
        json_object_size(chat->variables) > 0 ? json_incref(chat->variables) : NULL;
    return encode(parser, buffer_text(&parser->text), false, NULL, example, reason);
}

static const char *chat_shape(Field shape, bool has_answer) {
    if (has_answer && shape == FIELD_PROMPT) {
        return "prompt+completion";
    }
    return has_answer && shape == FIELD_INSTRUCTION ? "instruction+output" : field_key(shape);
}

static bool read_chat(ExampleParser *parser, Fields *fields, Example *example, Error *reason) {
    const ExampleRules *rules = parser->rules;
    if (!rules->chat) {
        return FAIL(reason, "the record is a chat, but the model has no chat template: give "
                            "--chat-template FILE");
    }
    Conversation chat = {.rules = rules, .dialects = parser->dialects};
    bool ok = conversation_read(&chat, fields, reason) &&
              choose_task(rules, chat.has_answer, example, reason) &&
              (example->task == TASK_SCORE ? encode_chat_to_score(parser, &chat, example, reason)
                                           : encode_chat_prompt(parser, &chat, example, reason));
    if (ok) {
        rendering_note_omissions(&chat, example->task, &example->notes);
    }
    example->shape = chat_shape(fields->shape, chat.has_answer);
    conversation_free(&chat);
    return ok;
}

static bool read_shape(ExampleParser *parser, Fields *fields, Example *example, Error *reason) {
    const json_t *value = fields_peek(fields, fields->shape);
    bool is_prompt = fields->shape == FIELD_PROMPT;
    if (fields->shape <= FIELD_PROMPT_TOKEN_IDS ||
        (is_prompt && json_is_number(json_array_get(value, 0)))) {
        return read_ids(parser->rules, fields, example, reason);
    }
    if (!parser->encoder) {
        return FAIL(reason, "the model has no tokenizer.json, so only input_ids and "
                            "prompt_token_ids can be read");
    }
    if (fields->shape == FIELD_TEXT) {
        return read_text(parser, fields, example, reason);
    }
    if (is_prompt && json_is_string(json_array_get(value, 0))) {
        return FAIL(reason, "\"%s\" is a list of strings: give each prompt a record of its own",
                    fields_name(fields, FIELD_PROMPT));
    }
    Field answer_field = fields_find_answer(fields, parser->rules->task);
    const json_t *answer = answer_field < FIELD_COUNT ? fields_peek(fields, answer_field) : NULL;
    bool is_raw = is_prompt && json_is_string(value) && !parser->rules->prompts_are_chat &&
                  !json_is_array(answer) && !json_member(answer, "role") &&
                  !json_member(answer, "from");
    return is_raw ? read_raw_prompt(parser, fields, example, reason)
                  : read_chat(parser, fields, example, reason);
}

static bool fit_length(const ExampleRules *rules, Example *example, Error *reason) {
    bool generates = example->task == TASK_GENERATE;
    size_t most = (size_t)rules->max_length - generates; /* room for one new token */
    if (example->tokens.count == 0) {
        return FAIL(reason, "the %s is empty", generates ? "prompt" : "row");
    }
    if (example->tokens.count > most) {
        if (!rules->truncate) {
            return FAIL(reason,
                        "the %s has %s tokens, but --max-model-len is %s%s: raise it, or cut such "
                        "rows with --truncate%s",
                        generates ? "prompt" : "row",
                        readable_count((int64_t)example->tokens.count).text,
                        readable_count(rules->max_length).text, generates ? " with the answer" : "",
                        generates ? "" : ", or score them in windows with --split-long");
        }
        example->truncated = true;
        example->notes.cut_tokens = (int64_t)(example->tokens.count - most);
        example->tokens.count = most;
        example->tokens.capacity = most;
        example->tokens.items = reallocate(example->tokens.items, most, sizeof(int32_t));
        example->is_target = reallocate(example->is_target, most, sizeof(bool));
    }
    int32_t length = (int32_t)example->tokens.count;
    example->prompt_length = generates ? length : MIN(example->prompt_length, length);
    return true;
}

static bool settle_targets(const ExampleRules *rules, Example *example, Error *reason) {
    if (rules->target_all) {
        mark_all(example);
    }
    example->is_target[0] = false;
    if (example->task == TASK_GENERATE || memchr(example->is_target, true, example->tokens.count)) {
        return true;
    }
    if (example->tokens.count == 1) {
        return FAIL(reason, "nothing to score: the row is one token, and the first has no logprob");
    }
    if (example->truncated) {
        return FAIL(reason,
                    "nothing to score in the %s tokens that --truncate leaves: raise "
                    "--max-model-len",
                    readable_count(rules->max_length).text);
    }
    return FAIL(reason, "nothing to score: the record has no answer, an empty one, or labels and "
                        "masks that leave none; --targets all scores the prompt too");
}

static void settle_scoring(const ExampleRules *rules, Example *example) {
    example->generation = rules->generation;
    example->generation.completions = 1;
    example->generation.stop = NULL;
}

static bool settle_generation(const ExampleRules *rules, Fields *fields, Example *example,
                              Error *reason) {
    GenerationSettings *settings = &example->generation;
    if (example->task == TASK_SCORE) {
        settle_scoring(rules, example);
        return true;
    }
    bool ok = row_settings_read(fields, &rules->generation, settings, reason) &&
              (rules->is_lenient || row_settings_check_stops(settings->stop, reason)) &&
              token_settings_read(fields, rules->vocab_size, example, reason) &&
              (settings->thinking_budget == NO_THINKING_BUDGET || rules->has_think_marks ||
               FAIL(reason, "thinking_token_budget: " NO_THINK_MARKS));
    settings->max_tokens = MIN(settings->max_tokens, rules->max_length - example->prompt_length);
    return ok;
}

static bool settle_unused(const ExampleRules *rules, Fields *fields, Example *example,
                          Error *reason) {
    unused_fields_note(fields, &example->notes);
    return (rules->is_lenient || unused_fields_check(fields, rules, example, reason)) &&
           fields_finish(fields, &example->id, &example->extra, reason);
}

static bool read_fields(ExampleParser *parser, Fields *fields, Example *example, Error *reason) {
    const ExampleRules *rules = parser->rules;
    if (!read_shape(parser, fields, example, reason)) {
        return false;
    }
    bool is_cut = rows_need_cutting(rules, example);
    bool ok =
        (is_cut ? rows_cut(rules, example, reason)
                : fit_length(rules, example, reason) && settle_targets(rules, example, reason)) &&
        settle_generation(rules, fields, example, reason) &&
        query_ids_read(fields, rules, example, reason) &&
        settle_unused(rules, fields, example, reason);
    if (ok && !is_cut) {
        rows_repeat_whole(example);
    }
    if (fields->body) {
        example->shape = "openai batch";
    }
    return ok;
}

static bool read_object(ExampleParser *parser, const FieldNames *names, json_t *record,
                        json_t *originals, Example *example, Error *reason) {
    Fields fields;
    bool ok = fields_open(&fields, names, record, originals, reason) &&
              read_fields(parser, &fields, example, reason);
    fields_free(&fields);
    return ok;
}

static bool read_side(ExampleParser *parser, const PairSide *side, json_t *originals,
                      Example *example, Error *reason) {
    if (!read_object(parser, &side->names, side->record, originals, example, reason)) {
        return FAIL_WITHIN(reason, "the %s answer", side->answer);
    }
    for (size_t i = 0; i < example->rows.count; i++) {
        example->rows.items[i].answer = side->answer;
    }
    return example->task == TASK_SCORE ||
           FAIL(reason, "the record has no %s answer: --field %s=NAME names it", side->answer,
                side->answer);
}

static bool read_pair(ExampleParser *parser, const json_t *record, json_t *originals,
                      Example *example, Error *reason) {
    PairSide sides[2];
    Example rejected = {0};
    bool ok = preference_split(parser->rules, &parser->names, record, sides, reason) &&
              read_side(parser, &sides[0], originals, example, reason) &&
              read_side(parser, &sides[1], originals, &rejected, reason);
    if (ok) {
        rows_append(example, &rejected);
        example->notes.cut_tokens += rejected.notes.cut_tokens;
        example->shape = "preference pair";
    }
    example_clear(&rejected);
    json_decref(sides[0].record);
    json_decref(sides[1].record);
    return ok;
}

static bool read_stored_row(const ExampleRules *rules, const Record *record, Example *example,
                            Error *reason) {
    if (!stored_example_read(rules, record->json, example, reason)) {
        return false;
    }
    settle_scoring(rules, example);
    if (rows_need_cutting(rules, example)) {
        return rows_cut(rules, example, reason);
    }
    bool ok = fit_length(rules, example, reason) && settle_targets(rules, example, reason);
    rows_repeat_whole(example);
    return ok;
}

static bool read_json(ExampleParser *parser, const Record *record, Example *example,
                      Error *reason) {
    json_t *originals = NULL;
    json_t *object = record_decode(record->json, &originals, reason);
    bool is_pair = parser->rules->preference && preference_is_pair(&parser->names, object);
    bool ok = object &&
              (is_pair ? read_pair(parser, object, originals, example, reason)
                       : read_object(parser, &parser->names, object, originals, example, reason));
    json_decref(object);
    json_decref(originals);
    return ok;
}

bool example_parse(ExampleParser *parser, const Record *record, Example *example, Error *reason) {
    *example = (Example){0};
    if (record->too_large) {
        return FAIL(reason, "the record is larger than %s: %s",
                    readable_bytes(MAX_RECORD_BYTES).text,
                    record->is_stored_row ? "lower --query-ids" : "split it");
    }
    bool ok = record->is_stored_row ? read_stored_row(parser->rules, record, example, reason)
                                    : read_json(parser, record, example, reason);
    if (!ok) {
        example_clear(example);
    }
    return ok;
}
