/* Whether the output folders among a job's inputs suit it. */
#ifndef LLMBATCH_JOB_INPUT_MATCH_H
#define LLMBATCH_JOB_INPUT_MATCH_H

#include "llmbatch/job/teacher.h"

/* Fails unless the ids of each mean the same to the teacher, and none is the job's own output. */
MUST_CHECK bool input_folders_match(const Teacher *teacher, const Options *options, Error *error);

#endif
