#include "llmbatch/replica/workload.h"

#include <math.h>

RowGroup row_group_of_one(const Example *example, const ExampleRow *row) {
    return (RowGroup){
        .rows = 1,
        .given = row->length,
        .scored = example_given_targets(example, row),
        .generated = example->task == TASK_GENERATE ? (double)example->generation.max_tokens : 0};
}

RowGroup row_group_of(const Example *example) {
    RowGroup group = row_group_of_one(example, &example->rows.items[0]);
    group.rows = (double)example->rows.count;
    if (example->task == TASK_SCORE) {
        for (size_t i = 1; i < example->rows.count; i++) {
            group.scored += example_given_targets(example, &example->rows.items[i]);
        }
        group.scored /= group.rows;
        group.given = (double)example->tokens.count / group.rows;
    }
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
