/* Why a model of no known family cannot run, as far as its config.json tells. */
#ifndef LLMBATCH_MODEL_FAMILIES_LACKING_H
#define LLMBATCH_MODEL_FAMILIES_LACKING_H

#include "llmbatch/base/json.h"

/* What it needs and llmbatch lacks, as "A, B and C", or NULL. The caller frees it. */
char *lacking_features(const json_t *source);

#endif
