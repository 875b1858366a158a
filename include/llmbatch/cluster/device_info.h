/* A device as a back end lists it and as ranks describe it to each other. */
#ifndef LLMBATCH_CLUSTER_DEVICE_INFO_H
#define LLMBATCH_CLUSTER_DEVICE_INFO_H

#include "llmbatch/base/common.h"

/* How a GPU reaches the others that its rank sees, at worst. */
typedef enum { LINK_UNSEEN, LINK_THROUGH_HOST, LINK_PCIE, LINK_NVLINK } PeerLink;

typedef struct {
    int32_t ordinal; /* as its rank counts */
    char uuid[48];
    char name[96];
    int64_t memory_bytes;
    double flops; /* a rough rate of matrix products, for sizing parts */
    PeerLink link;
} DeviceInfo;

#endif
