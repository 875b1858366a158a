/* Records drawn evenly from a whole input, in whatever order it is sorted. */
#ifndef LLMBATCH_JOB_INPUT_SAMPLE_H
#define LLMBATCH_JOB_INPUT_SAMPLE_H

#include "llmbatch/job/options.h"

typedef struct {
    uint64_t lot; /* the records with the lowest are drawn */
    Record record;
} SampledRecord;

typedef struct {
    ARRAY(SampledRecord) drawn; /* in the input's order; the sample owns their text */
    int64_t input_records;
} InputSample;

/* Reads all the files, several at once, and keeps `size` records or all that there are: the same
 * ones every time. The caller frees the sample after a failure too. */
MUST_CHECK bool input_sample_draw(const Options *options, int64_t size, InputSample *sample,
                                  Error *error);
void input_sample_free(InputSample *sample);

#endif
