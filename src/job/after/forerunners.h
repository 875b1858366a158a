/* The folders that --after names, and those that they came after in turn. */
#ifndef LLMBATCH_JOB_FORERUNNERS_H
#define LLMBATCH_JOB_FORERUNNERS_H

#include "llmbatch/job/teacher.h"
#include "llmbatch/store/manifest.h"

typedef struct {
    char *path; /* absolute */
    Manifest *manifest;
} Forerunner;

/* Each job once, in the order of their ids. It owns them; all zeros is empty. */
typedef ARRAY(Forerunner) Forerunners;

/* Refuses a folder that is unfinished, is the job's own output, or is another teacher's, as far as
 * `teacher` was loaded. The caller frees the list after a failure too. */
MUST_CHECK bool forerunners_open(const Options *options, const Teacher *teacher, Forerunners *list,
                                 Error *error);
void forerunners_free(Forerunners *list);

/* What templates take for now: the same as for the oldest folder, or a template that prints the
 * date would make every prompt a new one. */
time_t forerunners_date(const Forerunners *list);

/* Puts them in the identity of a manifest that has its settings. */
void forerunners_describe(const Forerunners *list, Manifest *manifest);

#endif
