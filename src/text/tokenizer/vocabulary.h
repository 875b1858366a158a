/* A growing map from spellings to numbers. All zeros is empty. */
#ifndef LLMBATCH_TOKENIZER_VOCABULARY_H
#define LLMBATCH_TOKENIZER_VOCABULARY_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/memory.h"

enum {
    NO_TOKEN = -1,
    TOKEN_ID_LIMIT = 1 << 22, /* ids are below it */
};

typedef struct {
    size_t start;
    uint32_t size;
    int32_t id;
} VocabularyEntry;

typedef struct {
    uint32_t hash;
    uint32_t entry; /* counted from 1; 0 in a free slot */
} VocabularySlot;

typedef struct {
    Buffer spellings;
    ARRAY(VocabularyEntry) entries; /* in the order of adding */
    VocabularySlot *slots;
    size_t slot_count;
} Vocabulary;

/* The spelling must be new. */
void vocabulary_add(Vocabulary *vocabulary, Text spelling, int32_t id);

/* NO_TOKEN if absent. */
int32_t vocabulary_find(const Vocabulary *vocabulary, Text spelling);

/* Valid until the next addition. */
Text vocabulary_spelling(const Vocabulary *vocabulary, size_t entry);

/* A sum over the entries below `id_end`, so that of two vocabularies is the sum of theirs. */
uint64_t vocabulary_hash(const Vocabulary *vocabulary, int32_t id_end);

void vocabulary_free(Vocabulary *vocabulary);

#endif
