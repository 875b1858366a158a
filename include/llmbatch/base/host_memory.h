/* How much memory this process may still take before the system, or Slurm, would kill it. */
#ifndef LLMBATCH_BASE_HOST_MEMORY_H
#define LLMBATCH_BASE_HOST_MEMORY_H

#include "llmbatch/base/error.h"

/* The least that the machine and each control group above the process have left. Cached files
 * count as free. `root` is the folder that holds proc and sys. */
MUST_CHECK bool host_memory_available(const char *root, int64_t *bytes, Error *error);

#endif
