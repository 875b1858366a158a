/* What the file system says of the input files, which tells without reading one that it is still
 * as it was. */
#ifndef LLMBATCH_JOB_INPUT_STAMP_H
#define LLMBATCH_JOB_INPUT_STAMP_H

#include "llmbatch/job/options.h"

typedef struct {
    int64_t size;   /* -1 where the file could not be examined: then the stamp equals no other */
    char text[104]; /* changes whenever the file may have */
} InputStamp;

/* A stamp for each input. The caller frees them. */
InputStamp *input_stamps_take(const Options *options);

/* Whether `recorded` is the text of this stamp. */
bool input_stamp_is(const InputStamp *stamp, const json_t *recorded);

/* Fails, naming it, if an input has grown or shrunk since `stamps` were taken. Looks at the
 * files from `first_file` up to `end_file`. */
MUST_CHECK bool input_stamps_check_sizes(const Options *options, const InputStamp *stamps,
                                         int64_t first_file, int64_t end_file, Error *error);

#endif
