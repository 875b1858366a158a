#include "batch.h"

#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"
#include "row_state.h"

typedef enum { SLOT_FREE, SLOT_PREFILLING, SLOT_DECODING, SLOT_FULLY_FED, SLOT_PHASES } SlotPhase;

typedef struct {
    SlotPhase phase;
    Sequence *sequence;
    int32_t fed, fed_limit; /* tokens */
} Slot;

struct Batch {
    StepLimits limits;
    SequenceSupply *supply;
    void *context;
    RowStates *states;
    Slot *slots;
    int32_t slots_in_phase[SLOT_PHASES];
    TokenList free_slots;
    Sequence *next; /* supplied, but not yet admitted */
    Slot *newest;
};

Batch *batch_create(const SchedulerOptions *options, SequenceSupply *supply, void *context) {
    Batch *batch = NEW(Batch);
    *batch = (Batch){.limits = options->limits,
                     .supply = supply,
                     .context = context,
                     .states = row_states_create(options),
                     .slots = NEW_ARRAY(Slot, options->limits.slots),
                     .slots_in_phase = {[SLOT_FREE] = options->limits.slots}};
    for (int32_t slot = options->limits.slots - 1; slot >= 0; slot--) {
        ARRAY_PUSH(&batch->free_slots, slot);
    }
    return batch;
}

void batch_free(Batch *batch) {
    row_states_free(batch->states);
    free(batch->slots);
    free(batch->free_slots.items);
    free(batch);
}

static void enter_phase(Batch *batch, Slot *slot, SlotPhase phase) {
    batch->slots_in_phase[slot->phase]--;
    batch->slots_in_phase[phase]++;
    slot->phase = phase;
}

bool batch_is_prefilling(const Batch *batch) {
    return batch->slots_in_phase[SLOT_PREFILLING] > 0;
}

int32_t batch_decoding_rows(const Batch *batch) {
    return batch->slots_in_phase[SLOT_DECODING];
}

bool batch_admit(Batch *batch, ScheduledStep *scheduled) {
    if (batch->free_slots.count == 0) {
        return false;
    }
    if (!batch->next) {
        batch->next = batch->supply(batch->context);
    }
    Sequence *sequence = batch->next;
    if (!sequence) {
        return false;
    }
    int32_t index = batch->free_slots.items[batch->free_slots.count - 1];
    int32_t fed_limit = sequence_fed_tokens(sequence);
    int32_t shared = row_state_open(batch->states, index, sequence);
    if (!row_state_grow(batch->states, index, fed_limit)) {
        row_state_release(batch->states, index);
        return false;
    }
    batch->free_slots.count--;
    batch->next = NULL;
    batch->newest = &batch->slots[index];
    *batch->newest = (Slot){.sequence = sequence, .fed = shared, .fed_limit = fed_limit};
    enter_phase(batch, batch->newest, SLOT_PREFILLING);
    sequence->slot = index;
    scheduled->shared_tokens += shared;
    return true;
}

bool batch_step_has_room(const Batch *batch, const Step *step) {
    return step->token_count < batch->limits.max_tokens &&
           step->target_count < batch->limits.max_targets;
}

/* Appends the slot's next token, and its target if it predicts one. */
static void feed_token(ScheduledStep *scheduled, Slot *slot) {
    Step *step = &scheduled->step;
    Sequence *sequence = slot->sequence;
    int32_t predicted = slot->fed + 1;
    bool is_drawn = predicted >= sequence->token_count;
    if (is_drawn || sequence->is_target[predicted]) {
        scheduled->owners[step->target_count] = (TargetOwner){sequence, predicted};
        step->targets[step->target_count++] = (StepTarget){
            .key = random_key(sequence->key, (uint64_t)predicted),
            .source = step->token_count,
            .token = is_drawn ? NO_TOKEN : sequence->tokens[predicted],
            .slot = sequence->slot,
            .sampling = is_drawn ? sequence->sampling : (Sampling){.top_p = 1},
        };
    }
    bool is_given = slot->fed < sequence->token_count;
    step->tokens[step->token_count++] =
        is_given ? sequence->tokens[slot->fed] : slot_reference(sequence->slot);
    slot->fed++;
}

/* Feeds tokens until `end` of them have been, or the step is full. */
static void add_span(Batch *batch, ScheduledStep *scheduled, Slot *slot, int32_t end) {
    Step *step = &scheduled->step;
    StepSpan span = {.first_token = step->token_count,
                     .first_position = slot->fed,
                     .slot = slot->sequence->slot};
    while (slot->fed < end && batch_step_has_room(batch, step)) {
        feed_token(scheduled, slot);
    }
    span.token_count = slot->fed - span.first_position;
    span.first_block = row_state_list(batch->states, span.slot, slot->fed, step);
    step->spans[step->span_count++] = span;
    if (slot->fed == slot->fed_limit) {
        enter_phase(batch, slot, SLOT_FULLY_FED);
    } else if (slot->fed >= slot->sequence->token_count) {
        enter_phase(batch, slot, SLOT_DECODING);
    }
}

void batch_add_prefill(Batch *batch, ScheduledStep *scheduled) {
    Slot *slot = batch->newest;
    add_span(batch, scheduled, slot, MIN(slot->sequence->token_count, slot->fed_limit));
}

void batch_add_decode(Batch *batch, ScheduledStep *scheduled) {
    for (Slot *slot = batch->slots; slot < batch->slots + batch->limits.slots; slot++) {
        if (slot->phase == SLOT_DECODING) {
            add_span(batch, scheduled, slot, slot->fed + 1);
            scheduled->step.decode_count++;
        }
    }
}

void batch_end_step(Batch *batch, const Step *step) {
    for (const StepSpan *span = step->spans; span < step->spans + step->span_count; span++) {
        Slot *slot = &batch->slots[span->slot];
        if (slot->phase == SLOT_FULLY_FED) {
            batch_remove(batch, slot->sequence);
        } else {
            row_state_trim(batch->states, span->slot, slot->fed);
        }
    }
}

void batch_remove(Batch *batch, Sequence *sequence) {
    if (sequence->slot == NO_SLOT) {
        return;
    }
    row_state_release(batch->states, sequence->slot);
    enter_phase(batch, &batch->slots[sequence->slot], SLOT_FREE);
    ARRAY_PUSH(&batch->free_slots, sequence->slot);
    sequence->slot = NO_SLOT;
}
