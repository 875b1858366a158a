#include "demand.h"

#include <math.h>

/* Answers are taken to go at least this far before any has been seen to. It is the default of
 * --max-tokens, which often cuts most of them, so such a job's first batch evicts no row. */
enum { LEAST_FORESEEN_TOKENS = 512 };

Demand demand_create(const StatePlan *plan, const AnswerLengths *lengths) {
    return (Demand){.plan = plan,
                    .survival = answer_lengths_survival(lengths),
                    .longest_answer = MAX(lengths->longest, LEAST_FORESEEN_TOKENS)};
}

/* Within a stretch, a row counts with its size at the end and its chance at the start. So there is
 * room for certain for the first BLOCK_TOKENS steps, and the rest errs by a fifth at most. */
void demand_add(Demand *demand, const RowDemand *row) {
    int64_t horizon = row->limit - row->length;
    if (row->can_stop) {
        horizon = MIN(horizon, MAX(demand->longest_answer - row->generated, 0) + BLOCK_TOKENS);
    }
    int bin = 0;
    double reached = survival_at(&demand->survival, row->generated, &bin);
    int64_t start = 0;
    for (int stretch = 0; stretch == 0 || start < horizon; stretch++) {
        int64_t end = MIN(start + MAX(start / 5, BLOCK_TOKENS), horizon);
        double chance = 1;
        if (row->can_stop) {
            chance =
                survival_at(&demand->survival, (double)(row->generated + start), &bin) / reached;
        }
        int64_t blocks = state_row_blocks(demand->plan, row->length + end) - row->shared_blocks;
        demand->blocks[stretch] += chance * (double)blocks;
        start = end;
    }
}

double demand_peak(const Demand *demand) {
    double peak = 0;
    for (int stretch = 0; stretch < DEMAND_STRETCHES; stretch++) {
        peak = fmax(peak, demand->blocks[stretch]);
    }
    return peak;
}
