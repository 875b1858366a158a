/* Finds the Arrow module beside the program, and loads it once. For any thread. */
#ifndef LLMBATCH_INPUT_ARROW_LOADER_H
#define LLMBATCH_INPUT_ARROW_LOADER_H

#include "arrow/module.h"

/* The error says how to get the module. */
const ArrowModule *arrow_module_load(Error *error);

#endif
