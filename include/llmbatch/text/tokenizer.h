/* tokenizer.json, with the ids that Hugging Face's libraries give.
 * A Tokenizer never changes, and threads share it. An Encoder belongs to one thread. */
#ifndef LLMBATCH_TEXT_TOKENIZER_H
#define LLMBATCH_TEXT_TOKENIZER_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"
#include "llmbatch/base/memory.h"

typedef struct Tokenizer Tokenizer;
typedef struct Encoder Encoder;

/* The bytes [start, end) of a text. */
typedef struct {
    size_t start, end;
} ByteRange;

typedef ARRAY(ByteRange) ByteRangeList;

/* Reads the tokenizer's files in a model's folder. A step that we lack is refused by name. */
Tokenizer *tokenizer_load(const char *model_directory, Error *error);
void tokenizer_free(Tokenizer *tokenizer); /* accepts NULL */

/* One more than the greatest id. */
int32_t tokenizer_size(const Tokenizer *tokenizer);
bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id);

/* The id of its eos_token, or -1. */
int32_t tokenizer_end_token(const Tokenizer *tokenizer);

/* Of each token's id and spelling and nothing else, as docs/output.md defines it. */
uint64_t tokenizer_vocabulary_hash(const Tokenizer *tokenizer);
uint64_t tokenizer_vocabulary_hash_below(const Tokenizer *tokenizer, int32_t id_end);

/* The bytes that a token stands for in the middle of a text, which need not be whole characters.
 * Empty for an id without a token. They last as long as the tokenizer. */
Text tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id);

typedef enum {
    DECODE_SKIP_SPECIAL = 1,
    DECODE_CONTINUATION = 2, /* the ids follow others, so a leading space is part of the text */
} DecodeFlags;

/* Appends valid UTF-8: an id without a token gives nothing, and broken bytes give U+FFFD. */
void tokenizer_decode(const Tokenizer *tokenizer, const int32_t *ids, size_t count, unsigned flags,
                      Buffer *text);

/* The tokenizer must outlive the encoder. */
Encoder *encoder_create(const Tokenizer *tokenizer);
void encoder_free(Encoder *encoder); /* accepts NULL */

/* Replaces `ids` with the tokens of valid UTF-8 `text`. With `add_special`, the tokenizer's own
 * BOS and EOS surround them, but text that starts with the BOS token gets no second one. `sources`,
 * unless NULL, gets the bytes of `text` that each token came from, in order and in whole
 * characters: tokens that share a character all have it. The tokenizer's own BOS has the empty
 * range at the start of the text, and its EOS the one at the end. */
MUST_CHECK bool encoder_encode(Encoder *encoder, Text text, bool add_special, TokenList *ids,
                               ByteRangeList *sources, Error *error);

#endif
