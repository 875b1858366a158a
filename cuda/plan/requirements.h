/* What the CUDA back end asks of a model, a card and a driver, and what it says when they fall
 * short. Plain C, so that tests need no GPU. CUDA's versions are 1000 * major + 10 * minor. */
#ifndef LLMBATCH_CUDA_PLAN_REQUIREMENTS_H
#define LLMBATCH_CUDA_PLAN_REQUIREMENTS_H

#include "llmbatch/backend/backend.h"

bool cuda_driver_suffices(int driver_version, int build_version, Error *error);

/* For a card newer than all that the build has machine code for. */
bool cuda_driver_compiles(int driver_version, int build_version, Error *error);

/* Compute capabilities are 10 * major + minor; `oldest_built` is the least of CUDA_ARCHS. */
bool cuda_card_suffices(const char *name, int capability, int oldest_built, Error *error);

typedef enum { COMPUTE_SHARED, COMPUTE_EXCLUSIVE, COMPUTE_PROHIBITED } ComputeMode;

/* For a device that gave no context; `cause` is CUDA's own text. */
void cuda_explain_no_context(int32_t ordinal, ComputeMode mode, const char *cause, Error *error);

/* Why NCCL cannot run inside graphs, or NULL. `nccl_version` is as ncclGetVersion() gives it. */
const char *cuda_graph_obstacle(int64_t driver_version, int64_t nccl_version);

#endif
