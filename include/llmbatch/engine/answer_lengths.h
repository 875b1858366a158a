/* How long answers are likely to be, from those seen so far. Plain values. */
#ifndef LLMBATCH_ENGINE_ANSWER_LENGTHS_H
#define LLMBATCH_ENGINE_ANSWER_LENGTHS_H

#include "llmbatch/base/common.h"

enum { LENGTH_BINS_PER_OCTAVE = 4, LENGTH_BINS = 31 * LENGTH_BINS_PER_OCTAVE };

/* In each bin of lengths, the tokens that answers have generated and the answers that stopped.
 * All zeros is empty. */
typedef struct {
    double tokens[LENGTH_BINS], stops[LENGTH_BINS];
    int32_t longest;
} AnswerLengths;

/* An answer that was cut, or is still going, has not stopped. Short answers end first, so the
 * estimate is fair only with those under way in it. */
void answer_lengths_add(AnswerLengths *lengths, int32_t length, bool has_stopped);

/* The fraction of answers that reach the start of each bin. */
typedef struct {
    double reaching[LENGTH_BINS + 1];
} Survival;

/* The Kaplan-Meier estimate. Past the longest answer, they stop at the rate of its last octave,
 * or of as many more as it takes to see a few stop. */
Survival answer_lengths_survival(const AnswerLengths *lengths);

/* Above 0. `bin` starts at 0 and is kept between calls, whose lengths must not fall. */
double survival_at(const Survival *survival, double length, int *bin);

#endif
