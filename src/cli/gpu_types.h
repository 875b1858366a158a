/* The cards that `plan` knows by name. */
#ifndef LLMBATCH_CLI_GPU_TYPES_H
#define LLMBATCH_CLI_GPU_TYPES_H

#include "llmbatch/job/options.h"

/* As Options.gpu_type counts them. */
#define GPU_TYPE_NAMES "a10|l40s|a100|h100|h200|b200"

/* Gives the memory and the speeds that are still 0 those of the options' card. */
void gpu_type_fill_in(Options *options);

#endif
