/* What Transformers 5's AutoTokenizer changes on top of tokenizer.json. */
#ifndef LLMBATCH_TOKENIZER_AUTO_TOKENIZER_H
#define LLMBATCH_TOKENIZER_AUTO_TOKENIZER_H

#include "llmbatch/base/json.h"

/* Edits `root`, the content of tokenizer.json, as the folder's other files say: the tokenizer's
 * class may replace its steps, and tokens are added. Sets `*splits_special` if special tokens in
 * text are to be read as ordinary text. */
MUST_CHECK bool auto_tokenizer_apply(const char *directory, json_t *root, bool *splits_special,
                                     Error *error);

#endif
