/* Gumbel-max sampling: the token is the one with the greatest logit / temperature + noise. A task
 * takes one target, and the shards exchange only their winners, with no CDF. */
#include "llmbatch/base/random.h"
#include "select.h"

/* The noise costs two logarithms, so only tokens whose bound reaches the best score get any. */
static void sample_row(void *context, int64_t row, int thread) {
    (void)thread;
    const Chunk *chunk = context;
    const Device *device = chunk->device;
    const StepTarget *target = &chunk->targets[row];
    const Verdict *verdict = &chunk->memory->verdicts[row];
    const float *logits = chunk_logits(chunk, row);
    Draw draw = {.winner = NO_RANKED};
    for (int32_t first = 0; verdict->sampled && first < device->id_count; first += LOGIT_RUN) {
        float bounds[LOGIT_RUN];
        int32_t places[LOGIT_RUN];
        int32_t count = MIN(LOGIT_RUN, device->id_count - first);
        device->kernels->bound_draws(bounds, logits + first, count, device->first_id + first,
                                     target);
        int32_t found = device->kernels->find_between(
            bounds, count, draw.winner == NO_RANKED ? -INFINITY : ranked_score(draw.winner),
            INFINITY, places);
        for (int32_t i = 0; i < found; i++) {
            float logit = logits[first + places[i]];
            if (logit >= verdict->floor) {
                int32_t id = device->first_id + first + places[i];
                float noise = gumbel_noise(random_uniform(target->key, (uint32_t)id));
                Ranked token = ranked(logit / target->sampling.temperature + noise, id);
                draw = token > draw.winner ? (Draw){token, logit} : draw;
            }
        }
    }
    chunk->memory->own_draws[row] = draw;
}

void cpu_gather_draws(const Chunk *chunk) {
    group_all_gather(chunk->device->group, chunk->memory->own_draws, chunk->memory->draws,
                     (size_t)chunk->count * sizeof(Draw));
}

Draw cpu_best_draw(const Chunk *chunk, int64_t row) {
    Draw best = {.winner = NO_RANKED};
    for (int64_t shard = 0; shard < chunk->device->blueprint.shards; shard++) {
        Draw draw = chunk->memory->draws[shard * chunk->count + row];
        best = draw.winner > best.winner ? draw : best;
    }
    return best;
}

void cpu_sample(Chunk *chunk) {
    thread_pool_run(chunk->device->pool, chunk->count, sample_row, chunk);
    cpu_gather_draws(chunk);
    for (int64_t row = 0; row < chunk->count; row++) {
        Draw draw = cpu_best_draw(chunk, row);
        if (draw.winner != NO_RANKED) {
            chunk->memory->verdicts[row].token = ranked_id(draw.winner);
            chunk->memory->verdicts[row].logit = draw.logit;
        }
    }
}
