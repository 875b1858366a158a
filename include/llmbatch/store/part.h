/* What writers and readers of part files share. */
#ifndef LLMBATCH_STORE_PART_H
#define LLMBATCH_STORE_PART_H

#include "llmbatch/store/manifest.h"

typedef enum { FINISH_STOP, FINISH_LENGTH, FINISH_SCORED, FINISH_TRUNCATED, FINISH_COUNT } Finish;

/* As rows/json has it. */
const char *finish_name(Finish finish);

/* Of one part, or the sum over several. */
typedef struct {
    int64_t parts, records, rows, tokens, targets, rejects, file_bytes;
    int64_t skipped; /* records, under --after, that have neither a row nor a reject */
    int64_t finishes[FINISH_COUNT]; /* rows */
} PartCounts;

/* What made a part, as its attributes say. */
typedef struct {
    char device[96];
    int32_t tensor_parallel_size;
} StoredOrigin;

void part_counts_add(PartCounts *sum, const PartCounts *counts);

/* The caller frees the result. */
char *part_path(const char *folder, int64_t part);

/* The part that a file's name stands for, or -1. */
int64_t part_from_name(const char *name);

#endif
