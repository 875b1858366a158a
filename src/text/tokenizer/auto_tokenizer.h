/* What Transformers 5's AutoTokenizer changes on top of tokenizer.json. */
#ifndef LLMBATCH_TOKENIZER_AUTO_TOKENIZER_H
#define LLMBATCH_TOKENIZER_AUTO_TOKENIZER_H

#include "llmbatch/base/json.h"

/* What those files settle that tokenizer.json has no place for. */
typedef struct {
    bool splits_special; /* special tokens in text are read as ordinary text */
    json_t *end_token;   /* eos_token as a string, or NULL; the caller releases it */
} AutoSettings;

/* Edits `root`, the content of tokenizer.json, as the folder's other files say: the tokenizer's
 * class may replace its steps, and tokens are added. */
MUST_CHECK bool auto_tokenizer_apply(const char *directory, json_t *root, AutoSettings *settings,
                                     Error *error);

#endif
