#include "preference.h"

#include "padding.h"

/* Stands in messages as a field's name. */
static const char implied_prompt_name[] = "the start of both answers";

static json_t *peek(const FieldNames *names, const json_t *record, Field field) {
    return names->name[field] ? json_member(record, names->name[field]) : NULL;
}

bool preference_is_pair(const FieldNames *names, const json_t *record) {
    return peek(names, record, FIELD_CHOSEN) || peek(names, record, FIELD_REJECTED);
}

static bool has_prompt(const FieldNames *names, const json_t *record) {
    for (Field field = FIELD_MESSAGES; field <= FIELD_INSTRUCTION; field++) {
        if (peek(names, record, field)) {
            return true;
        }
    }
    return false;
}

/* Arrow pads each column with the members of its own turns. */
static bool is_same_turn(const json_t *a, const json_t *b) {
    json_t *turns = json_pack("[oo]", json_deep_copy(a), json_deep_copy(b));
    padding_drop_from_value(turns, NULL);
    bool same = json_equal(json_array_get(turns, 0), json_array_get(turns, 1));
    json_decref(turns);
    return same;
}

/* Each answer keeps at least its last. */
static size_t count_common_turns(const json_t *chosen, const json_t *rejected) {
    size_t count = 0;
    while (count + 1 < MIN(json_array_size(chosen), json_array_size(rejected)) &&
           is_same_turn(json_array_get(chosen, count), json_array_get(rejected, count))) {
        count++;
    }
    return count;
}

/* As TRL's extract_prompt has it, a space before the first difference begins the answers. */
static size_t count_common_bytes(Text chosen, Text rejected) {
    size_t count = 0;
    while (count + 1 < MIN(chosen.size, rejected.size) &&
           chosen.data[count] == rejected.data[count]) {
        count++;
    }
    while (count > 0 && (chosen.data[count] & 0xc0) == 0x80) { /* within a character */
        count--;
    }
    bool differs = count > 0 && chosen.data[count] != rejected.data[count];
    return differs && chosen.data[count - 1] == ' ' ? count - 1 : count;
}

/* A new string or list of the bytes or turns from `start` up to `end`, or to the last. */
static json_t *slice(const json_t *whole, size_t start, size_t end) {
    if (json_is_string(whole)) {
        Text text = json_text(whole);
        return json_stringn_nocheck(text.data + start, MIN(end, text.size) - start);
    }
    json_t *turns = json_array();
    for (size_t i = start; i < MIN(end, json_array_size(whole)); i++) {
        json_push(turns, json_incref(json_array_get(whole, i)));
    }
    return turns;
}

/* The record's own shapes then stay in `extra`. */
static void take_prompt_from_answer(PairSide *side, size_t common) {
    const char *name = side->names.name[FIELD_COMPLETION];
    const json_t *whole = json_member(side->record, name);
    json_put(side->record, implied_prompt_name, slice(whole, 0, common));
    json_put(side->record, name, slice(whole, common, SIZE_MAX));
    for (Field field = FIELD_INPUT_IDS; field <= FIELD_TEXT; field++) {
        side->names.name[field] = field == FIELD_PROMPT ? implied_prompt_name : NULL;
        side->names.chosen[field] = field == FIELD_PROMPT;
        side->names.unread[field] = false;
    }
}

static bool starts_with_answer(const json_t *turns) {
    const json_t *first = json_array_get(turns, 0);
    return text_equal(json_text(json_member(first, "role")), text_of("assistant")) ||
           text_equal(json_text(json_member(first, "from")), text_of("gpt"));
}

/* Where the answers hold the prompt, it is what they have in common. A string beside two whole
 * chats is only one of their turns. */
static bool settle_prompt(const ExampleRules *rules, const FieldNames *names, const json_t *record,
                          PairSide sides[2], Error *reason) {
    const json_t *chosen = peek(names, record, FIELD_CHOSEN);
    const json_t *rejected = peek(names, record, FIELD_REJECTED);
    size_t common = count_common_turns(chosen, rejected);
    bool are_whole_chats = common > 0 && !starts_with_answer(chosen);
    if (has_prompt(names, record) &&
        !(are_whole_chats && json_is_string(peek(names, record, FIELD_PROMPT)))) {
        return true;
    }
    if (json_is_string(chosen) && json_is_string(rejected) && !rules->prompts_are_chat) {
        common = count_common_bytes(json_text(chosen), json_text(rejected));
    }
    if (common == 0) {
        return FAIL(reason,
                    "the pair has no prompt, and \"%s\" and \"%s\" are not two %s that start "
                    "alike: --field prompt=NAME names it",
                    names->name[FIELD_CHOSEN] ? names->name[FIELD_CHOSEN] : "chosen",
                    names->name[FIELD_REJECTED],
                    rules->prompts_are_chat ? "chats" : "chats or texts");
    }
    take_prompt_from_answer(&sides[0], common);
    take_prompt_from_answer(&sides[1], common);
    return true;
}

/* Without the field `own`, the record's usual answer is this side's, as in ms-swift's pairs. */
static PairSide make_side(const FieldNames *names, const json_t *record, Field own, Field other) {
    PairSide side = {.record = json_deep_copy(record), .names = *names, .answer = field_key(own)};
    REQUIRE(side.record);
    if (names->name[other]) {
        (void)json_object_del(side.record, names->name[other]); /* it may be absent */
    }
    if (peek(names, record, own)) {
        for (Field field = FIELD_COMPLETION; field <= FIELD_OUTPUT; field++) {
            side.names.chosen[field] = field == FIELD_COMPLETION;
        }
        side.names.name[FIELD_COMPLETION] = names->name[own];
        side.names.unread[FIELD_COMPLETION] = false;
    }
    side.names.name[own] = side.names.name[other] = NULL;
    side.names.chosen[own] = side.names.chosen[other] = false;
    return side;
}

bool preference_split(const ExampleRules *rules, const FieldNames *names, const json_t *record,
                      PairSide sides[2], Error *reason) {
    sides[0] = make_side(names, record, FIELD_CHOSEN, FIELD_REJECTED);
    sides[1] = make_side(names, record, FIELD_REJECTED, FIELD_CHOSEN);
    if (!peek(names, record, FIELD_REJECTED)) {
        return FAIL(reason, "the record has a chosen answer, but no rejected one: --field "
                            "rejected=NAME names it");
    }
    return settle_prompt(rules, names, record, sides, reason);
}
