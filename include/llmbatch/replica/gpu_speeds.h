/* What a kind of card and its links can be expected to sustain. Pure arithmetic, so `plan` and all
 * the ranks of a job reach the same figures. */
#ifndef LLMBATCH_REPLICA_GPU_SPEEDS_H
#define LLMBATCH_REPLICA_GPU_SPEEDS_H

#include "llmbatch/cluster/layout.h"

/* Each GPU's, a second: its 16-bit GEMMs, its memory, and an all-reduce in and across nodes. */
typedef struct {
    double flops, memory, link, network;
} GpuSpeeds;

typedef struct {
    const char *name; /* a word of the name that CUDA gives it */
    double gibibytes;
    GpuSpeeds speeds;
} GpuType;

/* In the order of gpu_types. */
#define GPU_TYPE_NAMES "a10|l40s|a100|h100|h200|b200"
extern const GpuType gpu_types[];

/* Those of its first card's type, or else guessed from that card's rate of GEMMs, with the links
 * and the network that its ranks have found. */
GpuSpeeds gpu_speeds_of(const Layout *layout);

/* No card but a Hopper sustains such a rate of GEMMs. */
bool gpu_is_hopper(double flops);

#endif
