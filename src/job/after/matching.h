/* Finds the rows that the input asks for and the old folders lack, by a sort-merge join. Its memory
 * does not grow with either side, nor with how often a prompt is repeated.
 *
 * Each record, or each of its scored rows, takes at most one lineage with the same content: the one
 * that began at its own number if there is one, and else the first that is left. Its further
 * completions are drawn as that lineage's first record would have drawn them. No two lineages of a
 * prompt have one origin, so no draw is ever repeated, except to go on with a row that was cut. */
#ifndef LLMBATCH_JOB_MATCHING_H
#define LLMBATCH_JOB_MATCHING_H

#include "forerunners.h"
#include "llmbatch/job/input_walk.h"
#include "llmbatch/store/lacking_rows.h"
#include "sorter.h"

typedef struct {
    const Options *options;
    const Teacher *teacher;
    const Forerunners *folders;
    time_t date;         /* what templates take for now */
    const char *scratch; /* a folder for what does not fit in memory */
    /* Told how many rows each record asks for, in their order; or NULL. */
    void (*count_asked)(void *context, int64_t record, int64_t rows);
    void *context;
} MatchOrders;

/* A new sorter of LackingRow, ready to be read by record and sample. */
Sorter *matching_find_lacking(const MatchOrders *orders, MatchCounts *counts, Error *error);

/* Leaves the example with the rows that `lacking` lists for its record. False if it has no such
 * rows, so the list is not of this input. */
MUST_CHECK bool matching_narrow(Example *example, const LackingRow *lacking, size_t count);

#endif
