/* Finding the model that --model names, and the rules by which its rows are read. */
#ifndef LLMBATCH_JOB_TEACHER_H
#define LLMBATCH_JOB_TEACHER_H

#include "llmbatch/job/options.h"

/* The folder for a path, or for a repo id in the local hub cache. The caller frees it. */
char *teacher_locate(const char *model, Error *error);

#endif
