/* The walk behind input_walk(), which --after also takes to learn what the input asks for. */
#ifndef LLMBATCH_JOB_INPUT_WALK_ORDERS_H
#define LLMBATCH_JOB_INPUT_WALK_ORDERS_H

#include "llmbatch/job/input_walk.h"

typedef struct {
    const Options *options;
    const Teacher *teacher;
    time_t date; /* what templates take for now */
    /* Every record, whatever --sample says; no check of --field, no warning, no detail_bytes. */
    bool wants_only_tokens;
    /* May take rows from each example before it is visited; or NULL. */
    bool (*narrow)(void *context, InputPosition at, Example *example, Error *error);
    void *narrow_context;
    RecordVisitor *visit;
    void *context;
} WalkOrders;

MUST_CHECK bool input_walk_run(const WalkOrders *orders, WalkCounts *counts, Error *error);

#endif
