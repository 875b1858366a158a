/* Byte-pair encoding. Threads share a BpeModel; a BpeState belongs to one. */
#ifndef LLMBATCH_TOKENIZER_BPE_H
#define LLMBATCH_TOKENIZER_BPE_H

#include "tokenizer_file.h"
#include "vocabulary.h"

typedef struct {
    int32_t left, right, result;
    uint32_t rank; /* counted from 1, and lower ones go first; 0 in a free slot */
} BpeMerge;

typedef struct {
    Vocabulary vocabulary;
    BpeMerge *merges; /* a hash table */
    size_t merge_mask;
    bool byte_level, ignore_merges, fuse_unknown;
    int32_t unknown;
    int32_t byte_ids[256];     /* of a byte or, unless `byte_level`, an ASCII character */
    int32_t fallback_ids[256]; /* of <0x00> to <0xFF>, where the model falls back to them */
    /* Whether no token can reach from this byte into a space mark after it. */
    bool ends_word[256];
} BpeModel;

typedef struct {
    int32_t id;
    uint32_t size; /* the word's bytes that it covers */
} BpeToken;

typedef struct {
    BpeToken token;
    int32_t previous, next; /* -1 at the ends */
    int32_t result;         /* of the merge with the next symbol */
    uint32_t rank;          /* of that merge; 0 for none */
} BpeSymbol;

typedef struct BpeCacheEntry BpeCacheEntry;

/* All zeros is ready. */
typedef struct {
    ARRAY(BpeToken) tokens;
    ARRAY(BpeSymbol) symbols;
    ARRAY(uint64_t) heap;
    Buffer spelling;
    BpeCacheEntry *cache;
} BpeState;

/* Fills a zeroed model, which needs freeing after a failure too. */
MUST_CHECK bool bpe_read(BpeModel *model, const TokenizerFile *file, bool byte_level, Error *error);
void bpe_free(BpeModel *model);

/* The slot that holds the pair's merge, or else the free one where it would go. */
static inline BpeMerge *bpe_merge_slot(const BpeModel *model, int32_t left, int32_t right) {
    uint64_t pair = (uint64_t)left << 32 | (uint64_t)right;
    for (size_t at = pair * 0x9e3779b97f4a7c15ULL >> 36;; at++) {
        BpeMerge *slot = &model->merges[at & model->merge_mask];
        if (slot->rank == 0 || (slot->left == left && slot->right == right)) {
            return slot;
        }
    }
}

/* The size of the first word of `text`: a start that gets the same tokens alone as in the whole.
 * SentencePiece models take whole paragraphs, and only words are worth caching. */
size_t bpe_first_word(const BpeModel *model, Text text);

/* Replaces `state->tokens` with those of a word of under 2 GiB. A character that the model cannot
 * spell is dropped, as the tokenizers library drops it, and counts to a neighbouring token. */
void bpe_encode(const BpeModel *model, BpeState *state, Text word);
void bpe_state_free(BpeState *state);

#endif
