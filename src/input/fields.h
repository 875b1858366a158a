/* A record's fields by their meaning, and an account of those used: the others are its `extra`. */
#ifndef LLMBATCH_INPUT_FIELDS_H
#define LLMBATCH_INPUT_FIELDS_H

#include "field_names.h"
#include "llmbatch/input/example.h"

/* What became of a field. Only one that is used is missing from `extra`. */
typedef enum {
    FATE_UNUSED, /* it is noted, or the record is a reject if --field asked for it */
    FATE_USED,
    FATE_KEPT,      /* it had its effect, or the user set it aside */
    FATE_OVERRULED, /* by the template, or by another part of the record; it is noted */
} Fate;

typedef struct {
    const FieldNames *names;
    json_t *record, *originals; /* see record_decode() */
    json_t *body;               /* of an OpenAI batch line, within `record`; else NULL */
    Field shape;
    Fate fate[FIELD_COUNT];
    json_t *set_aside; /* owned, or NULL: what `extra` keeps of the shape's own field */
} Fields;

/* Decodes a record and finds its shape. Call fields_free() whatever the result. */
MUST_CHECK bool fields_read(Fields *fields, const FieldNames *names, Text text, Error *reason);
/* The same for what record_decode() gave, to which it takes references of its own. */
MUST_CHECK bool fields_open(Fields *fields, const FieldNames *names, json_t *record,
                            json_t *originals, Error *reason);
void fields_free(Fields *fields);

/* The value, borrowed, or NULL where it is absent or null. Taking marks the field as used. */
json_t *fields_peek(const Fields *fields, Field field);
json_t *fields_take(Fields *fields, Field field);

/* The name that a field has in this record. */
const char *fields_name(const Fields *fields, Field field);

/* Of two fields with one meaning: `other` if the record has it, and either lacks `usual` or
 * --field asks for `other` alone. */
Field fields_prefer(const Fields *fields, Field usual, Field other);

/* The field that answers the record's prompt, or FIELD_COUNT if it has none. */
Field fields_find_answer(const Fields *fields, Task task);

/* Fails with the reason that the field is not `wanted`, such as "a string". */
MUST_CHECK bool fields_refuse(const Fields *fields, Field field, const char *wanted, Error *reason);

/* Takes a field that must be a string; an absent one is empty. */
MUST_CHECK bool fields_take_text(Fields *fields, Field field, Text *text, Error *reason);

/* The last use of `fields`: gives new references to the id, or NULL, and to what was not used. */
MUST_CHECK bool fields_finish(Fields *fields, json_t **id, json_t **extra, Error *reason);

#endif
