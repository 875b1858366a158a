/* Whether a target's stored values can all come from one distribution. */
#ifndef LLMBATCH_STORE_TARGET_CHECK_H
#define LLMBATCH_STORE_TARGET_CHECK_H

#include "llmbatch/store/part_reader.h"

/* `seen` is scratch: a false for each id of the vocabulary, and left so. */
MUST_CHECK bool target_check(const PartTarget *target, const TargetFormat *format, bool *seen,
                             Error *error);

#endif
