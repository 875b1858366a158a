/* From the engine's target to the store's, which is where --mass cuts the entries. */
#ifndef LLMBATCH_JOB_PACKING_H
#define LLMBATCH_JOB_PACKING_H

#include "llmbatch/engine/engine.h"
#include "llmbatch/store/packed_target.h"

/* Fills packed_target_size() bytes, aligned for an int32_t. Returns the mass of the tail. */
float pack_target(const TargetFormat *format, const Target *target, char *packed);

#endif
