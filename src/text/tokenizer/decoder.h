/* From ids to text. The decoder's steps are applied to each token once, when it is loaded. */
#ifndef LLMBATCH_TOKENIZER_DECODER_H
#define LLMBATCH_TOKENIZER_DECODER_H

#include "added_tokens.h"

typedef struct {
    size_t start; /* of its bytes, which those of its opening form follow */
    uint32_t size;
    uint32_t opening_size; /* where the form at the start of a text differs */
    bool exists, special, has_opening, is_fallback_byte;
} DecodedToken;

typedef struct {
    DecodedToken *tokens; /* by id */
    int32_t size;
    Buffer bytes;
    Buffer stripped; /* a character that is taken from the start of a text */
    int64_t strip_count;
} TokenDecoder;

/* Fills a zeroed decoder, which needs freeing after a failure too. `settings` may be NULL. */
MUST_CHECK bool token_decoder_read(TokenDecoder *decoder, const json_t *settings,
                                   const Vocabulary *vocabulary, const AddedTokens *added,
                                   Error *error);
void token_decoder_free(TokenDecoder *decoder);

/* NULL for an id without a token. */
const DecodedToken *token_decoder_find(const TokenDecoder *decoder, int32_t id);

/* As tokenizer_decode(). */
void token_decoder_run(const TokenDecoder *decoder, const int32_t *ids, size_t count,
                       unsigned flags, Buffer *text);

#endif
