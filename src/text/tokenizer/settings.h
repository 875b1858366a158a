/* Reads the options of one object of tokenizer.json: a step, a model or an added token. */
#ifndef LLMBATCH_TOKENIZER_SETTINGS_H
#define LLMBATCH_TOKENIZER_SETTINGS_H

#include "llmbatch/base/json.h"

/* The string at `key`, borrowed; "" if there is none. */
const char *setting_name(const json_t *object, const char *key);

bool setting_has_type(const json_t *object, const char *type);

/* Refuses a key, other than "type", that is not among the space-separated `known`. */
MUST_CHECK bool settings_known(const json_t *object, const char *known, Error *error);

/* Leaves `*flag` as it is where the key is absent or null. */
MUST_CHECK bool setting_flag(const json_t *object, const char *key, bool *flag, Error *error);

/* These must be there. */
MUST_CHECK bool setting_text(const json_t *object, const char *key, Text *text, Error *error);
MUST_CHECK bool setting_character(const json_t *object, const char *key, Text *text, Error *error);
MUST_CHECK bool setting_list(const json_t *object, const char *key, const json_t **list,
                             Error *error);

/* Calls `read` on the step or, for a Sequence, on each step under `list_key`; NULL has none.
 * Errors get the step's type. */
typedef bool StepReader(void *target, const json_t *step, Error *error);
MUST_CHECK bool settings_read_steps(const json_t *step, const char *list_key, StepReader *read,
                                    void *target, Error *error);

#endif
