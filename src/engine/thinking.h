/* A row's thinking budget, as a small value that each token moves on. A think block's tokens are
 * those after its opening mark, the prompt's too. Once it has as many as the budget, the tokens of
 * the forced closing follow. A later block has the whole budget again. */
#ifndef LLMBATCH_ENGINE_THINKING_H
#define LLMBATCH_ENGINE_THINKING_H

#include "llmbatch/engine/sequence.h"

typedef struct {
    const ThinkMarks *marks;
    int32_t budget;
    bool is_open;
    int32_t spent;                   /* the open block's tokens, those forced aside */
    int32_t forced;                  /* of the forced closing, so far */
    int32_t recent[MAX_MARK_TOKENS]; /* the last tokens, oldest first */
} Thinking;

Thinking thinking_begin(const ThinkMarks *marks, int32_t budget, const int32_t *prompt,
                        int32_t count);

/* The token that must come next, or NO_TOKEN. */
int32_t thinking_forced_token(const Thinking *thinking);

/* `token` is the forced one if there is any. NO_TOKEN stands for one that ends no mark. */
Thinking thinking_after(Thinking thinking, int32_t token);

/* The only token that could open or close a block next. */
int32_t thinking_decisive_token(const Thinking *thinking);

#endif
