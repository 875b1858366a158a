/* Steering, as edits to the logits in place that are undone after the draw. So the filters and the
 * draw need not know of it, and all else reads the model's own logits. A task takes one target. */
#include <math.h>

#include "select.h"

/* NULL for a row without, or whose logits are not finite. */
static const TargetSteering *steering_of(const Chunk *chunk, int64_t row) {
    int32_t number = chunk->targets[row].steering;
    bool is_steered = number != NO_STEERING && chunk->memory->verdicts[row].token != NO_TOKEN;
    return is_steered ? &chunk->step->steerings[number - 1] : NULL;
}

static int32_t last_token(const Chunk *chunk, int64_t row) {
    return chunk->device->work.slots[chunk->targets[row].slot];
}

/* NULL for an id of another shard. */
static float *logit_of(const Chunk *chunk, int64_t row, int32_t id) {
    int32_t at = id - chunk->device->first_id;
    return at >= 0 && at < chunk->device->id_count ? chunk_logits(chunk, row) + at : NULL;
}

static Ranked find_greatest(const Chunk *chunk, int64_t row) {
    const Device *device = chunk->device;
    const float *logits = chunk_logits(chunk, row);
    Ranked best = ranked(logits[0], device->first_id);
    for (int32_t first = 0; first < device->id_count; first += LOGIT_RUN) {
        int32_t places[LOGIT_RUN];
        int32_t found =
            device->kernels->find_between(logits + first, MIN(LOGIT_RUN, device->id_count - first),
                                          ranked_score(best), INFINITY, places);
        for (int32_t i = 0; i < found; i++) {
            Ranked token = ranked(logits[first + places[i]], device->first_id + first + places[i]);
            best = MAX(best, token);
        }
    }
    return best;
}

static void edit_row(void *context, int64_t row, int thread) {
    (void)thread;
    const Chunk *chunk = context;
    const SelectMemory *memory = chunk->memory;
    const TargetSteering *steering = steering_of(chunk, row);
    memory->own_draws[row] = (Draw){.winner = NO_RANKED};
    if (!steering) {
        return;
    }
    int32_t uncounted = steering->counts_last ? last_token(chunk, row) : NO_TOKEN;
    float *last_logit = logit_of(chunk, row, uncounted);
    memory->unedited_last[row] = last_logit ? *last_logit : 0;
    bool has_edit_for_last = false;
    for (int32_t i = steering->first_edit; i < steering->first_edit + steering->edit_count; i++) {
        LogitEdit edit = chunk->step->edits[i];
        float *logit = logit_of(chunk, row, edit.id);
        if (logit) {
            memory->unedited[i] = *logit;
            *logit = edited_logit(*logit, edit, uncounted, steering->penalties);
        }
        has_edit_for_last |= edit.id == uncounted;
    }
    if (last_logit && !has_edit_for_last) {
        LogitEdit edit = {.id = uncounted, .count = NOT_IN_ROW};
        *last_logit = edited_logit(*last_logit, edit, uncounted, steering->penalties);
    }
    memory->own_draws[row].winner = find_greatest(chunk, row);
}

void cpu_edit_logits(Chunk *chunk) {
    thread_pool_run(chunk->device->pool, chunk->count, edit_row, chunk);
    cpu_gather_draws(chunk);
    for (int64_t row = 0; row < chunk->count; row++) {
        const TargetSteering *steering = steering_of(chunk, row);
        if (steering) {
            Verdict *verdict = &chunk->memory->verdicts[row];
            Ranked best = cpu_best_draw(chunk, row).winner;
            int32_t forced = steering_forced_token(steering, last_token(chunk, row));
            verdict->token = forced != NO_TOKEN ? forced : ranked_id(best);
            verdict->ceiling = ranked_score(best);
            verdict->sampled &= forced == NO_TOKEN && verdict->ceiling > -INFINITY;
        }
    }
}

static void restore_row(void *context, int64_t row, int thread) {
    (void)thread;
    const Chunk *chunk = context;
    const SelectMemory *memory = chunk->memory;
    const TargetSteering *steering = steering_of(chunk, row);
    memory->own_draws[row] = (Draw){.winner = NO_RANKED};
    if (!steering) {
        return;
    }
    for (int32_t i = steering->first_edit; i < steering->first_edit + steering->edit_count; i++) {
        float *logit = logit_of(chunk, row, chunk->step->edits[i].id);
        if (logit) {
            *logit = memory->unedited[i];
        }
    }
    float *last_logit = steering->counts_last ? logit_of(chunk, row, last_token(chunk, row)) : NULL;
    if (last_logit) {
        *last_logit = memory->unedited_last[row];
    }
    int32_t token = memory->verdicts[row].token;
    const float *drawn = logit_of(chunk, row, token);
    if (drawn) {
        memory->own_draws[row] = (Draw){ranked(*drawn, token), *drawn};
    }
}

void cpu_restore_logits(Chunk *chunk) {
    thread_pool_run(chunk->device->pool, chunk->count, restore_row, chunk);
    cpu_gather_draws(chunk);
    for (int64_t row = 0; row < chunk->count; row++) {
        if (steering_of(chunk, row)) {
            chunk->memory->verdicts[row].logit = cpu_best_draw(chunk, row).logit;
        }
    }
}
