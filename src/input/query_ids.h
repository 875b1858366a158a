/* A record's `query_ids`: for each of its targets, the ids whose logprobs are stored too. */
#ifndef LLMBATCH_INPUT_QUERY_IDS_H
#define LLMBATCH_INPUT_QUERY_IDS_H

#include "fields.h"

/* Gives the example ids for so many targets, all -1. */
MUST_CHECK bool query_ids_allocate(const ExampleRules *rules, int64_t targets, Example *example,
                                   Error *reason);

/* Once the example's targets are settled. Does nothing without --query-ids. */
MUST_CHECK bool query_ids_read(Fields *fields, const ExampleRules *rules, Example *example,
                               Error *reason);

#endif
