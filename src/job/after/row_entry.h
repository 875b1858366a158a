/* What is sorted to match the rows that the input asks for with those of the old folders. */
#ifndef LLMBATCH_JOB_ROW_ENTRY_H
#define LLMBATCH_JOB_ROW_ENTRY_H

#include "llmbatch/base/hash.h"
#include "llmbatch/base/memory.h"

/* The `piece` of a prompt, and the `tokens` of an old row that was not cut. */
enum { PROMPT_PIECE = -1, UNCUT = INT32_MAX };

/* The first three members name a *lineage*: one occurrence of a prompt with all its completions,
 * over whichever folders they lie, or one scored row. */
typedef struct {
    XXH128_hash_t content;
    int64_t origin; /* the number of the record that began it */
    int32_t piece;  /* a scored row's sample */
    /* An old row's own, 0 if it is scored; for the input, how many it asks for. */
    int32_t sample;
    int32_t tokens; /* that an old row had generated when it was cut; for the input, max_tokens */
    int32_t folder; /* of an old row */
    int64_t record;
} RowEntry;

static inline XXH128_hash_t prompt_content(const int32_t *tokens, size_t count) {
    return XXH3_128bits(tokens, count * sizeof *tokens);
}

/* The same tokens with other labels are another row. */
static inline XXH128_hash_t scored_content(const int32_t *tokens, size_t count,
                                           const TokenList *positions) {
    uint64_t seed = XXH3_64bits(positions->items, positions->count * sizeof *positions->items);
    return XXH3_128bits_withSeed(tokens, count * sizeof *tokens, seed);
}

#endif
