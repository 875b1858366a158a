/* From an example's tokens to its rows: the sequences of a packed record, the windows of a long
 * one, and the two answers of a pair. */
#ifndef LLMBATCH_INPUT_ROW_CUTTING_H
#define LLMBATCH_INPUT_ROW_CUTTING_H

#include "llmbatch/input/example.h"

/* Whether the example, as its shape was read, is one for rows_cut(). */
bool rows_need_cutting(const ExampleRules *rules, const Example *example);

/* Replaces the example's tokens, targets and rows with rows that fit in the rules' length and have
 * a target each. Any rows that it has so far are sequences, which see nothing of each other. */
MUST_CHECK bool rows_cut(const ExampleRules *rules, Example *example, Error *reason);

/* Gives an example that was not cut a row of all its tokens for each completion. */
void rows_repeat_whole(Example *example);

/* Copies the other's rows and their tokens, as the example's next samples. */
void rows_append(Example *example, const Example *other);

#endif
