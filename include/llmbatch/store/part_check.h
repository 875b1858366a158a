/* Reads all of a part and checks all that the format promises of it. Memory grows with the part's
 * longest row and by 16 bytes a row, not with its targets. Several threads may check at once. */
#ifndef LLMBATCH_STORE_PART_CHECK_H
#define LLMBATCH_STORE_PART_CHECK_H

#include "llmbatch/store/part.h"

typedef struct {
    PartCounts counts;
    /* In a part that does not say how many rows its records asked for: those with fewer completions
     * than the job's -n. Each has its own "n", or has lost its last. */
    int64_t doubtful_records, first_doubtful_record;
} PartFindings;

/* The error is the first fault, after the part's path. */
MUST_CHECK bool part_check(const char *folder, const Manifest *manifest, int64_t part,
                           PartFindings *findings, Error *error);

#endif
