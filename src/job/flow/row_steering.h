/* From a record's settings to what steers and stops its answers. */
#ifndef LLMBATCH_JOB_ROW_STEERING_H
#define LLMBATCH_JOB_ROW_STEERING_H

#include "llmbatch/job/teacher.h"

/* NULL where nothing steers. It borrows from the teacher. */
Steering *row_steering_create(const Teacher *teacher, const Example *example);
void row_steering_free(Steering *steering); /* accepts NULL */

/* Whether any token, or this one, ends an answer. */
bool row_has_stop_tokens(const Teacher *teacher, const Example *example);
bool row_stops_at(const Teacher *teacher, const Example *example, int32_t token);

#endif
