/* Hands out parts on demand. A thread of rank 0 is the only reader of the input; it sends a part's
 * records, unparsed, to whichever replica asks next, so a slow one holds nobody up. */
#ifndef LLMBATCH_JOB_DISPATCHER_H
#define LLMBATCH_JOB_DISPATCHER_H

#include "../resume/claim.h"

typedef struct Dispatcher Dispatcher;

/* On rank 0. The arguments must outlive it. A failure to read ends the job. */
Dispatcher *dispatcher_start(const Options *options, const Claim *claim, const Layout *layout);

/* Waits until every replica has been told that no part is left. Accepts NULL. */
void dispatcher_finish(Dispatcher *dispatcher);

/* A replica's end. It starts as all zeros but for `worker`, its leader's number in the rank. */
typedef struct {
    int32_t worker;
    bool has_begun;
    Buffer parcel;
    size_t cursor;
    int64_t part;
    int64_t work;         /* see lacking_rows_work() */
    int64_t records_left; /* under --after, of those that lack a row: there may be none */
} PartFeed;

/* Waits for the next part. False if none is left, and then the feed holds no memory. */
bool part_feed_next_part(PartFeed *feed);

/* The record lasts until the next part. Under --after, its rows to make are added to `lacking`. */
Record part_feed_next_record(PartFeed *feed, LackingRowList *lacking);
bool part_feed_is_at_end(const PartFeed *feed);

#endif
