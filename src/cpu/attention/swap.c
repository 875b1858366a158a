/* Copies blocks between the KV cache and its swap space. A CPU step has ended when submit()
 * returns, so the copies are in order with the steps as they stand. */
#include "../runtime/device.h"

void cpu_swap_blocks(Device *device, const BlockSwap *swap) {
    for (int32_t i = 0; !device->failed && i < swap->count; i++) {
        char *cached = (char *)swap->cache + swap->moves[i].cache_block * swap->block_bytes;
        char *swapped = (char *)swap->swap + swap->moves[i].swap_block * swap->block_bytes;
        memcpy(swap->is_inward ? cached : swapped, swap->is_inward ? swapped : cached,
               (size_t)swap->block_bytes);
    }
}
