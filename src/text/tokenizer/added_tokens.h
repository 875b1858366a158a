/* Tokens that are found in the text as they stand, before the model sees the rest. */
#ifndef LLMBATCH_TOKENIZER_ADDED_TOKENS_H
#define LLMBATCH_TOKENIZER_ADDED_TOKENS_H

#include "steps.h"
#include "vocabulary.h"

typedef struct {
    Buffer spelling; /* normalised, if the token is */
    int32_t id;
    bool special, normalized, single_word, strips_left, strips_right;
} AddedToken;

typedef struct {
    ARRAY(const AddedToken *) sorted;
    bool first_bytes[256];
    bool skips_special;
} AddedTokenIndex;

typedef struct {
    ARRAY(AddedToken) all;
    AddedTokenIndex raw, normalized; /* to search before and after normalising */
    Vocabulary beyond_model;         /* those that the model lacks, spelled as in the file */
} AddedTokens;

/* Fills zeroed `added` from a list of objects; it needs freeing after a failure too. As in the
 * tokenizers library, a token has its id in `vocabulary` or else the next free one, and one that
 * comes again keeps its id and gets the new options. */
MUST_CHECK bool added_tokens_read(AddedTokens *added, const json_t *list,
                                  const Vocabulary *vocabulary, const TextSteps *steps,
                                  Error *error);
void added_tokens_free(AddedTokens *added);

/* Set `index` and `text`; the rest starts as zeros. */
typedef struct {
    const AddedTokenIndex *index;
    Text text;
    size_t next;       /* where the search goes on */
    size_t taken;      /* the end of the last token, with the space that it strips */
    size_t spaces_end; /* of the last run of spaces that was stripped */
} AddedTokenSearch;

/* The leftmost and then longest token, and its bytes; NULL after the last. */
const AddedToken *added_tokens_next(AddedTokenSearch *search, ByteRange *range);

#endif
