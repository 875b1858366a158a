/* Transformers' tokenizer classes. Most keep only the vocabulary, the merges and the post-processor
 * of tokenizer.json, and build the other steps themselves. */
#ifndef LLMBATCH_TOKENIZER_TOKENIZER_CLASS_H
#define LLMBATCH_TOKENIZER_TOKENIZER_CLASS_H

#include "llmbatch/base/json.h"

/* The roles of special tokens that every class knows, in the order that they are added. */
enum { ROLE_BOS, ROLE_EOS, ROLE_UNK, ROLE_SEP, ROLE_PAD, ROLE_CLS, ROLE_MASK, ROLE_COUNT };
extern const char *const token_role_keys[ROLE_COUNT];

typedef struct {
    const char *name;
    const char *default_tokens[ROLE_COUNT]; /* NULL for none */
    /* Replaces the steps in tokenizer.json; NULL for the class that takes the file as it is. */
    void (*rebuild)(json_t *root, const json_t *config);
    bool resets_special_tokens; /* to the default options */
} TokenizerClass;

/* The class that AutoTokenizer picks, from tokenizer_config.json, config.json and tokenizer.json.
 * NULL for one that we lack. */
const TokenizerClass *tokenizer_class_choose(const json_t *config, const json_t *model_config,
                                             const json_t *root, Error *error);

/* Whether tokenizer.json can overrule this class, where it was chosen with a NULL `root`. */
bool tokenizer_class_may_be_misnamed(const TokenizerClass *chosen);

/* A new object with the default tokens, as tokenizer_config.json would give them. */
json_t *tokenizer_class_defaults(const TokenizerClass *chosen);

/* For "fix_mistral_regex": gives Tekken's pattern to a byte-level Mistral that was saved before
 * Transformers 5, and so may have another. */
MUST_CHECK bool tokenizer_fix_mistral_regex(json_t *root, const json_t *model_config, Error *error);

#endif
