/* A job's rows in a few groups of like lengths, for estimates of time. */
#ifndef LLMBATCH_REPLICA_WORKLOAD_H
#define LLMBATCH_REPLICA_WORKLOAD_H

#include "llmbatch/base/memory.h"
#include "llmbatch/input/example.h"

/* The counts of tokens are means over its rows. */
typedef struct {
    double rows;
    double given, scored; /* the second are the targets among the first */
    double generated;     /* if the answer does not stop early */
} RowGroup;

/* All zeros is empty. The owner frees `items`. */
typedef ARRAY(RowGroup) Workload;

/* Of all the example's rows, and of one. */
RowGroup row_group_of(const Example *example);
RowGroup row_group_of_one(const Example *example, const ExampleRow *row);

/* Merges it into the group whose lengths are in the same half octaves, if there is one. */
void workload_add(Workload *workload, RowGroup group);

/* Adds every group of `more`, with `weight` times its rows. */
void workload_add_all(Workload *workload, const Workload *more, double weight);

#endif
