/* What a Tokenizer is made of. Text goes through added tokens, normalisers, added tokens again,
 * pre-tokenizers and the model, and the result between `prefix` and `suffix`. */
#ifndef LLMBATCH_TOKENIZER_PARTS_H
#define LLMBATCH_TOKENIZER_PARTS_H

#include "added_tokens.h"
#include "bpe.h"
#include "decoder.h"
#include "steps.h"

struct Tokenizer {
    AddedTokens added;
    TextSteps steps;
    BpeModel model;
    TokenList prefix, suffix;
    TokenDecoder decoder;
    int32_t end_token;
};

#endif
