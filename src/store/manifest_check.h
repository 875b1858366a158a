/* Whether a manifest whose members are each valid is still as it was written. */
#ifndef LLMBATCH_STORE_MANIFEST_CHECK_H
#define LLMBATCH_STORE_MANIFEST_CHECK_H

#include "llmbatch/store/manifest.h"

#define CHECKSUM_KEY "checksum"

/* A new string, for the member CHECKSUM_KEY: a hash of all the others. */
json_t *manifest_checksum(const json_t *root);

/* `manifest` was parsed from `root`. One without a checksum is held only to its job_id and to what
 * it says twice. */
MUST_CHECK bool manifest_check_intact(const json_t *root, const Manifest *manifest, Error *error);

#endif
