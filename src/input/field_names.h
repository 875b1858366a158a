/* The fields that a record may have, and the names that --field gives them. */
#ifndef LLMBATCH_INPUT_FIELD_NAMES_H
#define LLMBATCH_INPUT_FIELD_NAMES_H

#include "llmbatch/base/json.h"

typedef enum {
    /* Each of these gives a record its shape; the first wins. */
    FIELD_INPUT_IDS,
    FIELD_PROMPT_TOKEN_IDS,
    FIELD_MESSAGES,
    FIELD_CONVERSATIONS,
    FIELD_PROMPT,
    FIELD_INSTRUCTION,
    FIELD_TEXT,

    /* These go into a row's tokens or choose its targets. */
    FIELD_LABELS,
    FIELD_ATTENTION_MASK,
    FIELD_COMPLETION_MASK,
    FIELD_ASSISTANT_MASKS,
    FIELD_POSITION_IDS, /* this and the next are read under --split-packed */
    FIELD_SEQ_LENGTHS,
    FIELD_CHOSEN, /* this and the next under --preference */
    FIELD_REJECTED,
    FIELD_COMPLETION,
    FIELD_RESPONSE,
    FIELD_OUTPUT,
    FIELD_INPUT,
    FIELD_CONTEXT,
    FIELD_SYSTEM,
    FIELD_HISTORY,
    FIELD_TOOLS,
    FIELD_DOCUMENTS,
    FIELD_CHAT_TEMPLATE_KWARGS,

    FIELD_QUERY_IDS,
    FIELD_BODY,
    FIELD_ID,
    FIELD_CUSTOM_ID,

    /* For a row that generates. */
    FIELD_CONTINUE_FINAL_MESSAGE,
    FIELD_ADD_GENERATION_PROMPT,
    FIELD_MAX_TOKENS,
    FIELD_MAX_COMPLETION_TOKENS,
    FIELD_TEMPERATURE,
    FIELD_TOP_P,
    FIELD_TOP_K,
    FIELD_MIN_P,
    FIELD_SEED,
    FIELD_N,
    FIELD_STOP,
    FIELD_STOP_TOKEN_IDS,
    FIELD_PRESENCE_PENALTY,
    FIELD_FREQUENCY_PENALTY,
    FIELD_REPETITION_PENALTY,
    FIELD_LOGIT_BIAS,
    FIELD_MIN_TOKENS,
    FIELD_THINKING_TOKEN_BUDGET,
    FIELD_COUNT,
} Field;

/* Where each field is read from, after --field. The strings are borrowed. */
typedef struct {
    const char *name[FIELD_COUNT]; /* NULL: --field gave its usual name another meaning */
    bool chosen[FIELD_COUNT];      /* by --field KEY=NAME */
    bool unread[FIELD_COUNT];      /* by --field KEY=none */
} FieldNames;

MUST_CHECK bool field_names_init(FieldNames *names, const json_t *renames, Error *error);

/* The name that a field has without --field, and back. Any other name gives FIELD_COUNT. */
const char *field_key(Field field);
Field field_of_key(const char *key);

/* Appends the first names of the record's fields, for a message. */
void field_names_list(json_t *record, Buffer *list);

#endif
