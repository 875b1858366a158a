/* Rows that are given as token ids. */
#ifndef LLMBATCH_INPUT_TOKEN_IDS_H
#define LLMBATCH_INPUT_TOKEN_IDS_H

#include "fields.h"
#include "llmbatch/input/example.h"

/* Sets the example's tokens, less any padding, and `is_target`: for input_ids by their labels and
 * masks, for a prompt to none. Under --split-packed, its rows become the sequences that are marked.
 */
MUST_CHECK bool token_ids_read(Fields *fields, const ExampleRules *rules, Example *example,
                               Error *reason);

#endif
