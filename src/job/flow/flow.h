/* The way of a record through a replica. Three threads pass it on through bounded queues:
 *
 *     reader: parse and tokenise -> leader: run the steps -> writer: compress and publish
 *
 * Records keep their order, so a part's rows stand in record order, and the oldest part is written
 * as its rows end. But one long answer must not keep later parts from being published, or a kill
 * would lose them all. So a later part that has ended overtakes, whole, and the writer has two
 * parts open at most. A failure in any of the three threads ends the job. */
#ifndef LLMBATCH_JOB_FLOW_H
#define LLMBATCH_JOB_FLOW_H

#include "../tally.h"
#include "llmbatch/base/queue.h"
#include "llmbatch/job/teacher.h"
#include "llmbatch/replica/replica.h"
#include "llmbatch/store/part_writer.h"
#include "spool.h"

typedef struct Ticket Ticket;

/* One of a record's rows. */
typedef struct {
    Sequence sequence; /* first, so that the engine's pointer leads here */
    Ticket *ticket;
    const ExampleRow *given;   /* in the ticket's example */
    const LackingRow *lacking; /* in the ticket's list, under --after */
    int32_t target_count;      /* the most that it can have */
    TargetLog targets;
    TokenList generated;
    Buffer recent_bytes; /* of the generated text, where a stop string may have begun */
    bool ended_by_token;
    int32_t forced_tokens; /* of those generated */
    double tail_mass;
    size_t forecast_index;
} Row;

/* A record on its way. Whoever pops it from a queue owns it. Under --after, a part with nothing to
 * do has one without a row or a reject. */
struct Ticket {
    InputPosition at;
    int64_t part;
    bool ends_part;
    double work;   /* its share of its part's, in the units of part_work() */
    int64_t bytes; /* about what it takes of memory, targets aside */
    char *reject;  /* the reason, or NULL */
    /* Its part has a row too long for the cache, here or earlier, and will not be written. */
    bool is_left_out;
    int64_t length, cache_length; /* set if this row is too long */
    Example example;              /* less its `details` */
    Buffer details;               /* see row_details.h */
    bool starts_turn;             /* its answer is a chat's new turn, and continues no text */
    Steering *steering;           /* of all its rows, or NULL */
    bool is_all_forced;           /* a reject, and no fault of the model's */
    LackingRowList lacking;       /* under --after, one for each row */
    Row *rows;
    int32_t row_count, rows_begun, rows_ended;
    bool overtakes;
    bool precedes_sound_record; /* one that has overtaken it, and whose logits were finite */
    Ticket *previous, *next;    /* among those that the leader holds */
};

/* What the three threads share. All but the queues, the spool and the tally is only read. */
typedef struct {
    const Options *options;
    const Teacher *teacher;
    const Manifest *manifest;
    const Worker *leader;
    bool on_gpu, is_resumed;
    ExampleRules rules;
    PartOrigin origin;
    SharedTally *tally;
    Spool *spool;
    Queue *parsed, *finished; /* of Tickets */
    pthread_t reader, writer;
} Flow;

/* The threads' functions; each takes the Flow. */
void *flow_read(void *argument);
void *flow_write(void *argument);

/* Feeds the replica, in the leader's own thread. Collective with replica_follow(). */
void flow_feed(const Flow *flow, Replica *replica);

/* Fills in the rest of `flow` and starts the reader and the writer. Call it before the weights
 * load, so that the dispatcher need not wait for this replica. */
void flow_start(Flow *flow, int32_t step_tokens);

/* After flow_feed(); returns when the replica's last part is published. */
void flow_finish(Flow *flow);

#endif
