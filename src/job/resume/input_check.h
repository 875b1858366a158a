/* Whether the inputs are those of a folder's manifest, with as little reading as will tell. */
#ifndef LLMBATCH_JOB_INPUT_CHECK_H
#define LLMBATCH_JOB_INPUT_CHECK_H

#include "input_stamp.h"
#include "llmbatch/store/manifest.h"

/* A new description of the inputs, to compare with the manifest's; NULL on failure. Only files with
 * a stamp that the folder does not know are hashed, and the folder learns the stamps of those that
 * prove unchanged. After the first file that differs, the description is not to be trusted. */
json_t *input_check(const Options *options, const InputStamp *stamps, const Manifest *manifest,
                    Error *error);

#endif
