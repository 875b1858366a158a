/* Normalisers and pre-tokenizers, broken down into four kinds of step that change or cut text. */
#ifndef LLMBATCH_TOKENIZER_STEPS_H
#define LLMBATCH_TOKENIZER_STEPS_H

#include "llmbatch/base/json.h"
#include "normal_form.h"
#include "pattern.h"

enum { TEXT_STEP_LIMIT = 32 };

typedef enum { TEXT_NORMAL_FORM, TEXT_REPLACE, TEXT_PREPEND, TEXT_SPLIT } TextStepKind;

typedef enum {
    PREPEND_ALWAYS,
    PREPEND_IF_ABSENT,
    PREPEND_IF_ABSENT_AT_START, /* of the user's text */
} PrependRule;

/* What becomes of a match. */
typedef enum {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS,
} SplitBehavior;

typedef struct {
    TextStepKind kind;
    NormalForm form;
    Pattern pattern; /* to replace or split at */
    Buffer content;  /* to replace with or prepend */
    PrependRule prepend;
    SplitBehavior behavior;
    bool invert;
} TextStep;

typedef struct {
    TextStep items[TEXT_STEP_LIMIT];
    size_t count;
    size_t normalizer_count; /* these come first, and none splits */
    bool byte_level;         /* whether the model gets bytes rather than characters */
} TextSteps;

/* One thread's memory for one step. All zeros is ready. */
typedef struct {
    PatternSearch search;
    Rewrite rewrite;
} TextStepState;

/* Fills zeroed `steps` from the root of tokenizer.json. They need freeing after a failure too. */
MUST_CHECK bool text_steps_read(TextSteps *steps, const json_t *root, Error *error);
void text_steps_free(TextSteps *steps);

/* The scheme of a Metaspace step or decoder; false in `*prepends` for "never". */
MUST_CHECK bool metaspace_read(const json_t *step, Text *mark, bool *prepends, PrependRule *rule,
                               Error *error);

/* The bytes that the steps may write for a text. Chained steps could otherwise fill the memory. */
static inline size_t text_steps_allowance(Text text) {
    return MIN(64 * text.size + 4096, (size_t)INT32_MAX);
}

/* Applies a step that does not split to a piece that is not empty. The result lies in `state`. */
MUST_CHECK bool text_step_rewrite(const TextStep *step, TextStepState *state, TextPiece *piece,
                                  size_t *allowance, Error *error);
void text_step_state_free(TextStepState *state);

#endif
