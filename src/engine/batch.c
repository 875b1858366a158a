#include "batch.h"

#include <string.h>

#include "demand.h"
#include "llmbatch/base/error.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"
#include "row_state.h"
#include "steering.h"

/* Counts of tokens. While a row is being rebuilt, `fed` is behind `reached`. */
typedef struct {
    Sequence *sequence;
    int32_t fed;     /* that its state has */
    int32_t reached; /* that were ever fed: their targets have been asked for */
    int32_t given, limit;
    int32_t given_targets; /* that have been asked for */
    TokenList drawn;       /* as far as the host has seen them */
} Slot;

struct Batch {
    SchedulerOptions options;
    SequenceSupply *supply;
    void *context;
    RowStates *states;
    Slot *slots;
    TokenList free_slots;
    TokenList by_age; /* slots, oldest first: the running rows, and then the waiting ones */
    size_t running;
    Sequence *next; /* supplied, but not yet admitted */
    AnswerLengths ended;
    Demand demand; /* of the running rows, once the step has needed it */
    bool has_demand;
};

Batch *batch_create(const SchedulerOptions *options, SequenceSupply *supply, void *context) {
    Batch *batch = NEW(Batch);
    *batch = (Batch){.options = *options,
                     .supply = supply,
                     .context = context,
                     .states = row_states_create(options),
                     .slots = NEW_ARRAY(Slot, options->limits.slots)};
    for (int32_t slot = options->limits.slots - 1; slot >= 0; slot--) {
        ARRAY_PUSH(&batch->free_slots, slot);
    }
    return batch;
}

void batch_free(Batch *batch) {
    for (int32_t slot = 0; slot < batch->options.limits.slots; slot++) {
        free(batch->slots[slot].drawn.items);
    }
    row_states_free(batch->states);
    free(batch->slots);
    free(batch->free_slots.items);
    free(batch->by_age.items);
    free(batch);
}

static Slot *slot_at_age(const Batch *batch, size_t age) {
    return &batch->slots[batch->by_age.items[age]];
}

static bool has_waiting_rows(const Batch *batch) {
    return batch->running < batch->by_age.count;
}

static bool is_decoding(const Slot *slot) {
    return slot->fed >= slot->given && slot->fed < slot->limit;
}

bool batch_is_prefilling(const Batch *batch) {
    const Slot *youngest = batch->running > 0 ? slot_at_age(batch, batch->running - 1) : NULL;
    return youngest && youngest->fed < youngest->given;
}

bool batch_is_generating(const Batch *batch) {
    for (size_t age = 0; age < batch->running; age++) {
        if (is_decoding(slot_at_age(batch, age))) {
            return true;
        }
    }
    return has_waiting_rows(batch);
}

/* Admission */

static void add_demand(Batch *batch, int32_t index) {
    const Slot *slot = &batch->slots[index];
    RowDemand row = {.length = MAX(slot->reached, slot->given),
                     .limit = slot->limit,
                     .generated = (int32_t)slot->drawn.count,
                     .can_stop = slot->sequence->can_stop,
                     .shared_blocks = row_state_shared_blocks(batch->states, index)};
    demand_add(&batch->demand, &row);
}

static void foresee_demand(Batch *batch) {
    AnswerLengths lengths = batch->ended;
    for (size_t age = 0; age < batch->by_age.count; age++) {
        const Slot *slot = slot_at_age(batch, age);
        if (slot->sequence->can_stop) {
            answer_lengths_add(&lengths, (int32_t)slot->drawn.count, false);
        }
    }
    batch->demand = demand_create(&batch->options.state, &lengths);
    for (size_t age = 0; age < batch->running; age++) {
        add_demand(batch, batch->by_age.items[age]);
    }
    batch->has_demand = true;
}

/* Gives a new or a waiting row what it can have without running a token, if it should run. */
static bool try_to_start(Batch *batch, int32_t index, Step *step) {
    Slot *slot = &batch->slots[index];
    int32_t shared = 0;
    if (!row_state_open(batch->states, index, slot->sequence, &shared)) {
        return false;
    }
    if (!batch->has_demand) {
        foresee_demand(batch);
    }
    add_demand(batch, index);
    bool has_room = demand_peak(&batch->demand) <= row_states_capacity(batch->states);
    if ((batch->running > 0 && !has_room) ||
        !row_state_swap_in(batch->states, index, shared, step, &slot->fed)) {
        row_state_close(batch->states, index);
        batch->has_demand = false;
        return false;
    }
    batch->running++;
    return true;
}

void batch_resume(Batch *batch, ScheduledStep *scheduled) {
    bool has_resumed = true;
    while (has_resumed && has_waiting_rows(batch) && !batch_is_prefilling(batch)) {
        has_resumed = try_to_start(batch, batch->by_age.items[batch->running], &scheduled->step);
    }
}

bool batch_admit(Batch *batch, ScheduledStep *scheduled) {
    if (batch->free_slots.count == 0 || has_waiting_rows(batch) || batch_is_prefilling(batch)) {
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
    Slot *slot = &batch->slots[index];
    slot->sequence = sequence;
    slot->limit = sequence_fed_tokens(sequence);
    slot->given = MIN(sequence->token_count, slot->limit);
    slot->reached = 0;
    slot->given_targets = 0;
    slot->drawn.count = 0;
    if (!try_to_start(batch, index, &scheduled->step)) {
        return false;
    }
    batch->next = NULL;
    batch->free_slots.count--;
    ARRAY_PUSH(&batch->by_age, index);
    sequence->slot = index;
    slot->reached = slot->fed;
    scheduled->shared_tokens += slot->fed;
    return true;
}

/* Feeding */

bool batch_step_has_room(const Batch *batch, const Step *step) {
    const StepLimits *limits = &batch->options.limits;
    return step->token_count < limits->max_tokens && step->target_count < limits->max_targets &&
           step->span_count < limits->max_spans;
}

static bool predicts_target(const Slot *slot, int32_t position) {
    const Sequence *sequence = slot->sequence;
    return position >= slot->reached &&
           (position + 1 >= sequence->token_count || sequence->is_target[position + 1]);
}

/* With stages, the device that draws a token is not the one that embeds it. */
static bool is_pipelined(const Batch *batch) {
    return batch->options.stages > 1;
}

static bool can_feed_drawn(const Batch *batch, const Slot *slot) {
    return !is_pipelined(batch) ||
           (size_t)(slot->fed - slot->sequence->token_count) < slot->drawn.count;
}

static int32_t next_token(const Batch *batch, const Slot *slot) {
    const Sequence *sequence = slot->sequence;
    if (slot->fed < sequence->token_count) {
        return sequence->tokens[slot->fed];
    }
    if (slot->fed == slot->reached && !is_pipelined(batch)) {
        return slot_reference(sequence->slot);
    }
    /* The step that drew it is no longer in flight. */
    size_t index = (size_t)(slot->fed - sequence->token_count);
    REQUIRE(index < slot->drawn.count);
    return slot->drawn.items[index];
}

/* Whether the step has room for what the row's next draw needs. The oldest row always has. */
static bool can_steer(const Batch *batch, const Step *step, const Slot *slot) {
    const SteeringState *state = slot->sequence->steered;
    return !state ||
           step->edit_count + steering_edit_count(state) <= batch->options.limits.max_edits;
}

static void add_query_ids(const Batch *batch, Step *step, const Slot *slot, bool is_drawn) {
    int64_t width = batch->options.query_count;
    const int32_t *asked = is_drawn ? NULL : slot->sequence->query_ids;
    for (int64_t i = 0; i < width; i++) {
        step->query_ids[step->target_count * width + i] =
            asked ? asked[slot->given_targets * width + i] : NO_TOKEN;
    }
}

static void add_target(const Batch *batch, ScheduledStep *scheduled, Slot *slot) {
    Step *step = &scheduled->step;
    Sequence *sequence = slot->sequence;
    int32_t predicted = slot->fed + 1;
    bool is_drawn = predicted >= sequence->token_count;
    StepTarget target = {
        .key = random_key(sequence->key, (uint64_t)predicted),
        .source = step->token_count,
        .token = is_drawn ? NO_TOKEN : sequence->tokens[predicted],
        .slot = sequence->slot,
        .sampling = is_drawn ? sequence->sampling : (Sampling){.top_p = 1},
    };
    if (is_drawn && sequence->steered) {
        target.steering =
            steering_add_target(sequence->steered, predicted - sequence->token_count, step);
    }
    add_query_ids(batch, step, slot, is_drawn);
    slot->given_targets += !is_drawn;
    scheduled->owners[step->target_count] = (TargetOwner){sequence, predicted};
    step->targets[step->target_count++] = target;
}

static void feed_token(const Batch *batch, ScheduledStep *scheduled, Slot *slot) {
    Step *step = &scheduled->step;
    if (predicts_target(slot, slot->fed)) {
        add_target(batch, scheduled, slot);
    }
    bool is_rebuilt = slot->fed < slot->reached;
    if (is_rebuilt && slot->fed < slot->given) {
        scheduled->rebuilt_given++;
    } else if (is_rebuilt) {
        scheduled->rebuilt_generated++;
    }
    step->tokens[step->token_count++] = next_token(batch, slot);
    slot->fed++;
    slot->reached = MAX(slot->reached, slot->fed);
}

static bool can_list(const Batch *batch, const Step *step, int32_t end) {
    return step->block_count + divide_up(end, BLOCK_TOKENS) <= batch->options.limits.max_blocks;
}

/* The row has room for its tokens before `end`, and so has the step. */
static void add_span(Batch *batch, ScheduledStep *scheduled, Slot *slot, int32_t end) {
    Step *step = &scheduled->step;
    StepSpan *span = &step->spans[step->span_count++];
    *span = (StepSpan){.first_token = step->token_count,
                       .token_count = end - slot->fed,
                       .first_position = slot->fed,
                       .slot = slot->sequence->slot};
    row_state_list(batch->states, span, step);
    while (slot->fed < end) {
        feed_token(batch, scheduled, slot);
    }
}

/* The last place up to `end` at which the row's given tokens can be cut. */
static int32_t cut_at_or_before(const Batch *batch, const Slot *slot, int32_t end) {
    bool is_recurrent = batch->options.state.slab_blocks > 0;
    return is_recurrent && end < slot->given ? end - end % BLOCK_TOKENS : end;
}

/* Where the step's room for tokens, targets or edits ends the row's next chunk. */
static int32_t chunk_end(const Batch *batch, const Step *step, const Slot *slot) {
    const StepLimits *limits = &batch->options.limits;
    int32_t last = can_steer(batch, step, slot) ? slot->given : slot->given - 1;
    last = MIN(last, slot->fed + limits->max_tokens - step->token_count);
    int32_t end = slot->fed;
    for (int32_t targets = step->target_count; end < last && targets < limits->max_targets; end++) {
        targets += predicts_target(slot, end);
    }
    return cut_at_or_before(batch, slot, end);
}

/* Returns whether only a snapshot ended the span, so that another may follow. */
static bool add_prefill_span(Batch *batch, ScheduledStep *scheduled, Slot *slot) {
    int32_t room = chunk_end(batch, &scheduled->step, slot);
    int32_t wanted = row_state_span_end(batch->states, slot->sequence->slot, slot->fed, room);
    int32_t end = wanted;
    /* A window holds a whole chunk until the step's end, so a shorter one may fit. */
    while (end > slot->fed && !(can_list(batch, &scheduled->step, end) &&
                                row_state_grow(batch->states, slot->sequence->slot, end))) {
        end = cut_at_or_before(batch, slot, slot->fed + (end - slot->fed) / 2);
    }
    if (end == slot->fed) {
        return false;
    }
    add_span(batch, scheduled, slot, end);
    return end == wanted && wanted < room;
}

void batch_add_prefill(Batch *batch, ScheduledStep *scheduled) {
    Slot *slot = slot_at_age(batch, batch->running - 1);
    bool goes_on = true;
    while (goes_on && batch_step_has_room(batch, &scheduled->step)) {
        goes_on = add_prefill_span(batch, scheduled, slot);
    }
}

static void evict_youngest(Batch *batch, ScheduledStep *scheduled) {
    int32_t index = batch->by_age.items[--batch->running];
    if (row_state_swap_out(batch->states, index, batch->slots[index].fed, &scheduled->step)) {
        scheduled->swaps++;
    }
    row_state_close(batch->states, index);
    batch->has_demand = false;
    scheduled->evictions++;
}

/* For one more token, at the cost of younger rows, of which the step has none yet. The youngest row
 * that finds no room just sits the step out: it loses nothing until an older one needs its blocks.
 */
static bool make_room(Batch *batch, ScheduledStep *scheduled, size_t age) {
    int32_t index = batch->by_age.items[age];
    while (!row_state_grow(batch->states, index, batch->slots[index].fed + 1)) {
        if (age + 1 == batch->running) {
            return false;
        }
        evict_youngest(batch, scheduled);
    }
    return true;
}

/* Whether a row that is being rebuilt can have one more span, and leave one to each younger row. */
static bool can_catch_up(Batch *batch, const Step *step, size_t age) {
    const StepLimits *limits = &batch->options.limits;
    const Slot *slot = slot_at_age(batch, age);
    int64_t spans = step->span_count + (int64_t)(batch->running - age);
    return slot->fed < slot->reached && spans <= MIN(limits->max_spans, limits->max_tokens) &&
           can_list(batch, step, slot->fed + 1) &&
           row_state_grow(batch->states, slot->sequence->slot, slot->fed + 1);
}

static int64_t decoding_rows_a_step(const Batch *batch) {
    int64_t rows = 0;
    for (size_t age = 0; age < batch->running; age++) {
        rows += is_decoding(slot_at_age(batch, age));
    }
    return is_pipelined(batch) ? divide_up(rows, batch->options.stages) : rows;
}

void batch_add_decode(Batch *batch, ScheduledStep *scheduled) {
    Step *step = &scheduled->step;
    int64_t room = decoding_rows_a_step(batch);
    for (size_t age = 0; age < batch->running && room > 0; age++) {
        Slot *slot = slot_at_age(batch, age);
        bool has_token = is_decoding(slot) && can_feed_drawn(batch, slot) &&
                         can_list(batch, step, slot->fed + 1) && can_steer(batch, step, slot) &&
                         make_room(batch, scheduled, age);
        room -= has_token;
        for (; has_token; has_token = can_catch_up(batch, step, age)) {
            add_span(batch, scheduled, slot, slot->fed + 1);
        }
    }
    step->decode_count = step->span_count;
}

void batch_end_step(Batch *batch, ScheduledStep *scheduled) {
    scheduled->used_blocks = row_states_used_blocks(batch->states);
    scheduled->waiting_rows = (int32_t)(batch->by_age.count - batch->running);
    scheduled->running_rows = (int32_t)batch->running;
    scheduled->holds_back = batch->next != NULL;
    for (size_t age = batch->running; age-- > 0;) {
        Slot *slot = slot_at_age(batch, age);
        if (slot->fed == slot->limit) {
            batch_remove(batch, slot->sequence);
        } else {
            row_state_trim(batch->states, slot->sequence->slot, slot->fed);
        }
    }
    row_states_end_step(batch->states);
    batch->has_demand = false;
}

void batch_note_drawn(Batch *batch, const Sequence *sequence, int32_t token) {
    if (sequence->slot != NO_SLOT) {
        ARRAY_PUSH(&batch->slots[sequence->slot].drawn, token);
    }
}

void batch_remove(Batch *batch, Sequence *sequence) {
    int32_t index = sequence->slot;
    if (index == NO_SLOT) {
        return;
    }
    if (sequence->can_stop) {
        answer_lengths_add(&batch->ended, (int32_t)batch->slots[index].drawn.count,
                           sequence->state == SEQUENCE_STOPPED);
    }
    size_t age = batch->by_age.count - 1;
    while (batch->by_age.items[age] != index) {
        age--;
    }
    if (age < batch->running) {
        batch->running--;
    }
    batch->by_age.count--;
    memmove(&batch->by_age.items[age], &batch->by_age.items[age + 1],
            (batch->by_age.count - age) * sizeof index);
    row_state_release(batch->states, index);
    ARRAY_PUSH(&batch->free_slots, index);
    sequence->slot = NO_SLOT;
}
