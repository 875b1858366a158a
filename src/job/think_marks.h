/* The tokens that open and close a model's think block. */
#ifndef LLMBATCH_JOB_THINK_MARKS_H
#define LLMBATCH_JOB_THINK_MARKS_H

#include "llmbatch/job/teacher.h"

/* Sets the teacher's, from --reasoning-config or else from its vocabulary. They stay NULL for a
 * model without, which fails only if the options ask for them. */
MUST_CHECK bool think_marks_load(Teacher *teacher, const Options *options, Error *error);
void think_marks_free(ThinkMarks *marks); /* accepts NULL */

#endif
