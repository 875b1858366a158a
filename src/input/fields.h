/* A record's fields by their meaning, and an account of those used: the others are its `extra`. */
#ifndef LLMBATCH_INPUT_FIELDS_H
#define LLMBATCH_INPUT_FIELDS_H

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

    FIELD_LABELS,
    FIELD_ATTENTION_MASK,
    FIELD_COMPLETION,
    FIELD_RESPONSE,
    FIELD_INPUT,
    FIELD_OUTPUT,
    FIELD_SYSTEM,
    FIELD_HISTORY,
    FIELD_TOOLS,
    FIELD_CHAT_TEMPLATE_KWARGS,
    FIELD_BODY,
    FIELD_ID,
    FIELD_CUSTOM_ID,
    FIELD_MAX_TOKENS,
    FIELD_MAX_COMPLETION_TOKENS,
    FIELD_TEMPERATURE,
    FIELD_TOP_P,
    FIELD_TOP_K,
    FIELD_MIN_P,
    FIELD_SEED,
    FIELD_N,
    FIELD_STOP,
    FIELD_COUNT,
} Field;

/* Where each field is read from, after --field. The strings are borrowed. */
typedef struct {
    const char *name[FIELD_COUNT]; /* NULL: --field gave its usual name another meaning */
    bool chosen[FIELD_COUNT];      /* by --field */
} FieldNames;

MUST_CHECK bool field_names_init(FieldNames *names, const json_t *renames, Error *error);

/* The name that a field has without --field. */
const char *field_key(Field field);

typedef struct {
    const FieldNames *names;
    json_t *record, *originals; /* see record_decode() */
    json_t *body;               /* of an OpenAI batch line, within `record`; else NULL */
    Field shape;
    bool used[FIELD_COUNT];
    json_t *set_aside; /* owned, or NULL: what `extra` keeps of the shape's own field */
} Fields;

/* Decodes a record and finds its shape. Call fields_free() whatever the result. */
MUST_CHECK bool fields_read(Fields *fields, const FieldNames *names, Text text, Error *reason);
void fields_free(Fields *fields);

/* The value, borrowed, or NULL where it is absent or null. Taking marks the field as used. */
json_t *fields_peek(const Fields *fields, Field field);
json_t *fields_take(Fields *fields, Field field);

/* The name that a field has in this record. */
const char *fields_name(const Fields *fields, Field field);

/* Fails with the reason that the field is not `wanted`, such as "a string". */
MUST_CHECK bool fields_refuse(const Fields *fields, Field field, const char *wanted, Error *reason);

/* Takes a field that must be a string; an absent one is empty. */
MUST_CHECK bool fields_take_text(Fields *fields, Field field, Text *text, Error *reason);

/* The last use of `fields`: gives new references to the id, or NULL, and to what was not used. */
MUST_CHECK bool fields_finish(Fields *fields, json_t **id, json_t **extra, Error *reason);

#endif
