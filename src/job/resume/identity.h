/* A job's identity: its inputs' content, its model and template, and the options that change tokens
 * or stored values. Paths, ranks, batching and shard are not part of it. */
#ifndef LLMBATCH_JOB_IDENTITY_H
#define LLMBATCH_JOB_IDENTITY_H

#include "llmbatch/job/teacher.h"
#include "llmbatch/store/manifest.h"

/* A new manifest with only its model, tokenizer, settings, forerunners and format. */
Manifest *identity_describe(const Teacher *teacher, const Options *options, Error *error);

/* Sets job_id, once the inputs are there too. */
void identity_seal(Manifest *manifest);

/* Whether both are the same job; if not, `difference` says how ours differs. Inputs are compared
 * only if ours has them. */
MUST_CHECK bool identity_matches(const Manifest *ours, const Manifest *theirs, Error *difference);

/* Says how our settings differ from an old folder's, apart from those by which a dataset grows. */
void identity_list_other_settings(const Manifest *ours, const Manifest *old, Buffer *differences);

#endif
