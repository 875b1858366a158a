#include "llmbatch/replica/workload.h"

#include <math.h>

RowGroup row_group_of(const Example *example) {
    RowGroup group = {
        .rows = (double)example->generation.completions,
        .given = (double)example->tokens.count,
        .generated = example->task == TASK_GENERATE ? (double)example->generation.max_tokens : 0};
    int64_t scored = 0;
    for (size_t i = 0; i < example->tokens.count; i++) {
        scored += example->is_target[i];
    }
    group.scored = (double)scored;
    return group;
}

/* 0 has one to itself, so rows that are only scored join no others. */
static int half_octave(double tokens) {
    return ilogb(1 + tokens * tokens);
}

void workload_add(Workload *workload, RowGroup group) {
    int given = half_octave(group.given);
    int generated = half_octave(group.generated);
    for (size_t i = 0; i < workload->count; i++) {
        RowGroup *like = &workload->items[i];
        if (half_octave(like->given) == given && half_octave(like->generated) == generated) {
            like->rows += group.rows;
            double weight = group.rows / like->rows;
            like->given += weight * (group.given - like->given);
            like->scored += weight * (group.scored - like->scored);
            like->generated += weight * (group.generated - like->generated);
            return;
        }
    }
    ARRAY_PUSH(workload, group);
}

void workload_add_all(Workload *workload, const Workload *more, double weight) {
    for (size_t i = 0; i < more->count; i++) {
        RowGroup group = more->items[i];
        group.rows *= weight;
        workload_add(workload, group);
    }
}
