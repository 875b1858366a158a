/* `llmbatch serve`: a teacher that stays loaded and scores rows over HTTP. Rank 0 listens, and
 * every replica scores. docs/serving.md has the routes. */
#ifndef LLMBATCH_SERVE_SERVE_H
#define LLMBATCH_SERVE_SERVE_H

#include "llmbatch/job/options.h"

/* Collective. Starts and stops MPI, and may exit instead of returning. */
ExitCode serve_run(const Options *options);

#endif
