/* How a row's draws are steered; backend/steering.h has the arithmetic. The engine only reads
 * these, so a record's completions may share them. Every id is within the vocabulary. */
#ifndef LLMBATCH_ENGINE_STEERING_RULES_H
#define LLMBATCH_ENGINE_STEERING_RULES_H

#include "llmbatch/backend/step.h"
#include "llmbatch/base/memory.h"

enum { MAX_MARK_TOKENS = 16 };

/* None is empty, and the first two have at most MAX_MARK_TOKENS. */
typedef struct {
    TokenList opening, closing; /* of a think block */
    TokenList forced_closing;   /* what closes it once its budget is spent */
} ThinkMarks;

typedef struct {
    int32_t id;
    float bias;
} LogitBias;

typedef struct {
    Penalties penalties;
    ARRAY(LogitBias) biases;
    int32_t min_tokens;
    TokenList banned;              /* until the answer has min_tokens */
    const ThinkMarks *think_marks; /* NULL: there is no budget */
    int32_t thinking_budget;
} Steering;

#endif
