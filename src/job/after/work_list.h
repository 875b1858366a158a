/* Gives a job with --after its list of lacking rows. For rank 0, once the folder is claimed. */
#ifndef LLMBATCH_JOB_WORK_LIST_H
#define LLMBATCH_JOB_WORK_LIST_H

#include "../resume/claim.h"

/* Sets the claim's `lacking` to the folder's list, after making it if there is none. Does nothing
 * for a job without --after. */
MUST_CHECK bool work_list_claim(const Options *options, const Teacher *teacher, Claim *claim,
                                Error *error);

#endif
