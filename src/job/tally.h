/* What a rank has done in this run, counted by its threads and summed over the ranks. */
#ifndef LLMBATCH_JOB_TALLY_H
#define LLMBATCH_JOB_TALLY_H

#include <pthread.h>

#include "llmbatch/input/notes.h"

typedef enum {
    /* A Standing of forecast.h, in the units of part_work(). */
    TALLY_PROGRESS,
    TALLY_ENDING_WORK,
    TALLY_GIVEN_TOKENS,
    TALLY_SHARED_TOKENS, /* given, but found in the cache */
    TALLY_GENERATED_TOKENS,
    TALLY_ROWS,
    TALLY_GENERATED_ROWS,
    TALLY_CUT_ROWS, /* by --max-tokens or --max-model-len */
    TALLY_REJECTS,
    TALLY_TARGETS,
    TALLY_TAIL_MASS,
    TALLY_PARTS,
    TALLY_LEFT_OUT_PARTS, /* for a row that is too long for the cache */
    TALLY_FILE_BYTES,
    /* Occupancy: what steps held, and what they could have. */
    TALLY_PREFILL_TOKENS,
    TALLY_PREFILL_ROOM,
    TALLY_DECODE_ROWS,
    TALLY_DECODE_ROOM,
    TALLY_FILLED_SLOTS, /* with --refill, while there was input to fill them from */
    TALLY_SLOTS,
    TALLY_REFILL_STEPS,
    /* The KV cache: the steps' seconds, and the same times its fullness, the rows under way, and
     * those of them that waited. */
    TALLY_STEP_SECONDS,
    TALLY_CACHE_SECONDS,
    TALLY_ROW_SECONDS,
    TALLY_WAITING_SECONDS,
    TALLY_HELD_BACK_SECONDS, /* in which a new row found no room */
    TALLY_EVICTIONS,
    TALLY_SWAPS,
    TALLY_REBUILT_TOKENS,
    TALLY_COUNT
} TallyItem;

typedef struct {
    double of[TALLY_COUNT];
    InputNotes notes; /* for the summary alone */
} Tally;

/* Starts as {.lock = PTHREAD_MUTEX_INITIALIZER}. */
typedef struct {
    pthread_mutex_t lock;
    Tally tally;
} SharedTally;

void tally_add(Tally *sum, const Tally *more);

/* Moves a thread's own counts into the rank's. */
void tally_flush(SharedTally *shared, Tally *own);
Tally tally_read(SharedTally *shared);

#endif
