/* For LD_PRELOAD. The rank joins its NCCL peers, and then leaves them waiting for ever. */
#include <unistd.h>

__attribute__((visibility("default"))) int ncclAllReduce(void);

int ncclAllReduce(void) {
    for (;;) {
        pause();
    }
}
