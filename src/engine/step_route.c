#include "step_route.h"

#include "llmbatch/base/pulse.h"

typedef enum { BROADCAST, SEND, RECEIVE } Direction;

typedef struct {
    Direction direction;
    Group *group;
    int peer;
} Hop;

static void carry(Hop hop, void *data, size_t bytes) {
    if (bytes == 0) {
        return;
    }
    if (hop.direction == BROADCAST) {
        group_broadcast(hop.group, data, bytes);
    } else if (hop.direction == SEND) {
        group_send(hop.group, hop.peer, data, bytes);
    } else {
        group_receive(hop.group, hop.peer, data, bytes);
    }
}

static void carry_counts(Hop hop, Step *step) {
    int32_t *const members[] = {&step->token_count,    &step->span_count,     &step->decode_count,
                                &step->block_count,    &step->target_count,   &step->swap_in_count,
                                &step->swap_out_count, &step->steering_count, &step->edit_count};
    int32_t counts[COUNT_OF(members)];
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        counts[i] = *members[i];
    }
    /* A follower waits here for as long as the leader waits for input. */
    bool is_receiving =
        hop.direction == BROADCAST ? group_index(hop.group) > 0 : hop.direction == RECEIVE;
    PulseState before = pulse_enter(is_receiving ? PULSE_RESTING : PULSE_WORKING);
    carry(hop, counts, sizeof counts);
    pulse_enter(before);
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        *members[i] = counts[i];
    }
}

static void carry_step(const Engine *engine, Hop hop, Step *step) {
    carry_counts(hop, step);
    size_t blocks = (size_t)step->block_count * (size_t)engine->options.limits.block_tables;
    size_t moves = (size_t)step->swap_in_count + (size_t)step->swap_out_count;
    size_t queries = (size_t)step->target_count * (size_t)engine->options.query_count;
    carry(hop, step->tokens, (size_t)step->token_count * sizeof *step->tokens);
    carry(hop, step->spans, (size_t)step->span_count * sizeof *step->spans);
    carry(hop, step->blocks, blocks * sizeof *step->blocks);
    carry(hop, step->targets, (size_t)step->target_count * sizeof *step->targets);
    carry(hop, step->moves, moves * sizeof *step->moves);
    carry(hop, step->steerings, (size_t)step->steering_count * sizeof *step->steerings);
    carry(hop, step->edits, (size_t)step->edit_count * sizeof *step->edits);
    carry(hop, step->query_ids, queries * sizeof *step->query_ids);
}

void step_share_with_shards(const Engine *engine, Step *step) {
    carry_step(engine, (Hop){.direction = BROADCAST, .group = engine->shards}, step);
}

void step_send_to_first_stage(const Engine *engine, Step *step) {
    carry_step(engine, (Hop){SEND, engine->stages, 0}, step);
}

void step_take(const Engine *engine, Step *step) {
    if (group_index(engine->shards) == 0) {
        int count = group_size(engine->stages);
        int previous = (group_index(engine->stages) + count - 1) % count;
        carry_step(engine, (Hop){RECEIVE, engine->stages, previous}, step);
    }
    step_share_with_shards(engine, step);
}

void step_hand_on(const Engine *engine, Step *step) {
    int next = group_index(engine->stages) + 1;
    if (group_index(engine->shards) == 0 && next < group_size(engine->stages) - 1) {
        carry_step(engine, (Hop){SEND, engine->stages, next}, step);
    }
}
