/* The blocks of cache that a set of rows is expected to hold in the steps to come.
 *
 * Reserving for every row's limit would leave most of the cache empty, and admitting rows until it
 * is full would have them evict each other as they grow. So a row is admitted if the expected peak
 * still fits. Each row counts with the chance that it has not stopped by then, and only as far
 * ahead as answers have been seen to go. A row that cannot stop counts in full, up to its limit. */
#ifndef LLMBATCH_ENGINE_DEMAND_H
#define LLMBATCH_ENGINE_DEMAND_H

#include "llmbatch/engine/answer_lengths.h"
#include "llmbatch/model/state.h"

typedef struct {
    int32_t length, limit; /* in tokens: what it needs now, and the most that it can */
    int32_t generated;
    bool can_stop;
    int32_t shared_blocks; /* that it takes from the prefix cache */
} RowDemand;

/* Stretches of steps: the first is BLOCK_TOKENS long, and the later ones grow. */
enum { DEMAND_STRETCHES = 104 };

typedef struct {
    const StatePlan *plan;
    Survival survival;
    int32_t longest_answer;
    double blocks[DEMAND_STRETCHES];
} Demand;

/* With no rows yet. Borrows the plan. */
Demand demand_create(const StatePlan *plan, const AnswerLengths *lengths);

void demand_add(Demand *demand, const RowDemand *row);
double demand_peak(const Demand *demand);

#endif
