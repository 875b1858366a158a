/* Whether a target's stored values can all come from one distribution. */
#ifndef LLMBATCH_STORE_TARGET_CHECK_H
#define LLMBATCH_STORE_TARGET_CHECK_H

#include "llmbatch/store/part_reader.h"

/* `entry_of` is scratch: a zero for each id of the vocabulary, and left so unless this fails. */
MUST_CHECK bool target_check(const PartTarget *target, const TargetFormat *format,
                             int32_t *entry_of, Error *error);

#endif
