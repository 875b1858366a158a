/* Transfers of known size, several at once: what groups are built from. */
#ifndef LLMBATCH_CLUSTER_TRANSFER_H
#define LLMBATCH_CLUSTER_TRANSFER_H

#include "llmbatch/base/common.h"

/* A send if `from` is set, else a receive into `to`. */
typedef struct {
    int32_t rank;
    int channel;
    const void *from;
    void *to;
    size_t size;
} Transfer;

/* Starts them all and waits for them all. */
void world_transfer(const Transfer *transfers, size_t count);

#endif
