/* The logits at the ids that a target asks for. Each shard gives the bits of those that it has and
 * zeros for the others, so that a sum of integers brings them together unchanged. */
#include "select.h"

void cpu_gather_queries(const Chunk *chunk) {
    const Device *device = chunk->device;
    int64_t width = device->blueprint.report.query_count;
    const int32_t *ids = chunk->step->query_ids + chunk->first_target * width;
    for (int64_t i = 0; i < chunk->count * width; i++) {
        int32_t at = ids[i] - device->first_id;
        bool is_own = at >= 0 && at < device->id_count;
        chunk->memory->query_bits[i] =
            is_own ? float_to_bits(chunk_logits(chunk, i / width)[at]) : 0;
    }
    group_sum_integers(device->group, chunk->memory->query_bits, (size_t)(chunk->count * width));
}
