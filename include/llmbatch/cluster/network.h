/* This host's network, as the kernel describes it. Nothing here is collective or sends a byte. */
#ifndef LLMBATCH_CLUSTER_NETWORK_H
#define LLMBATCH_CLUSTER_NETWORK_H

#include "llmbatch/base/buffer.h"

/* Appends the interfaces that are up, with their addresses. */
void network_describe(Buffer *text);

/* The bytes a second of its fastest ports together: of those for RDMA if any is active, since NCCL
 * prefers them. 0 if no port tells its rate, as in many virtual machines. `root` holds sys/. */
double network_speed(const char *root);

#endif
