#include "llmbatch/engine/scheduler.h"

#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"
#include "llmbatch/engine/cache_blocks.h"

typedef struct {
    Sequence *sequence; /* NULL: free */
    int32_t fed, fed_limit;
    TokenList blocks;
    /* Blocks that end before the token that predicts the first target may be shared. */
    int32_t shareable_blocks, named_blocks;
    PrefixName last_name;
} Slot;

struct Scheduler {
    SchedulerOptions options;
    SequenceSupply *supply;
    void *context;
    CacheBlocks *cache;
    Slot *slots;
    TokenList free_slots;
    int64_t listed_blocks; /* over the slots, counting a shared block each time */
    Sequence *waiting;     /* supplied, but not yet admitted */
    Slot *prefilling;      /* the one row that has given tokens left */
    int32_t decoding;      /* rows past their given tokens, with more to feed */
    int32_t batch_admissions, batch_rows;
    bool batch_closed;
};

void scheduled_step_init(ScheduledStep *scheduled, const Geometry *geometry) {
    *scheduled = (ScheduledStep){.step = {.tokens = NEW_ARRAY(int32_t, geometry->max_tokens),
                                          .spans = NEW_ARRAY(StepSpan, geometry->max_spans),
                                          .blocks = NEW_ARRAY(int32_t, geometry->max_blocks),
                                          .targets = NEW_ARRAY(StepTarget, geometry->max_targets)},
                                 .owners = NEW_ARRAY(TargetOwner, geometry->max_targets)};
}

void scheduled_step_free(ScheduledStep *scheduled) {
    free(scheduled->step.tokens);
    free(scheduled->step.spans);
    free(scheduled->step.blocks);
    free(scheduled->step.targets);
    free(scheduled->owners);
}

Scheduler *scheduler_create(const SchedulerOptions *options, SequenceSupply *supply,
                            void *context) {
    const Geometry *limits = &options->geometry;
    /* Enough for one longest prefix or several short ones a row. Keeping all that the cache could
     * hold would touch every page of a CPU's. */
    int64_t idle_limit =
        MAX(divide_up(limits->max_length, BLOCK_TOKENS), 4 * (int64_t)limits->slots);
    Scheduler *scheduler = NEW(Scheduler);
    *scheduler =
        (Scheduler){.options = *options,
                    .supply = supply,
                    .context = context,
                    .cache = cache_blocks_create(options->cache_blocks, (int32_t)idle_limit),
                    .slots = NEW_ARRAY(Slot, limits->slots)};
    for (int32_t slot = limits->slots - 1; slot >= 0; slot--) {
        ARRAY_PUSH(&scheduler->free_slots, slot);
    }
    return scheduler;
}

void scheduler_free(Scheduler *scheduler) {
    if (!scheduler) {
        return;
    }
    for (int32_t slot = 0; slot < scheduler->options.geometry.slots; slot++) {
        free(scheduler->slots[slot].blocks.items);
    }
    free(scheduler->slots);
    free(scheduler->free_slots.items);
    cache_blocks_free(scheduler->cache);
    free(scheduler);
}

int64_t scheduler_longest_row(const SchedulerOptions *options) {
    /* The last token is never fed. */
    return (int64_t)(options->cache_blocks - 1) * BLOCK_TOKENS + 1;
}

/* From the end, so that a prefix's later blocks are forgotten before its earlier ones. */
static void release_blocks(Scheduler *scheduler, Slot *slot) {
    while (slot->blocks.count > 0) {
        cache_blocks_release(scheduler->cache, slot->blocks.items[--slot->blocks.count]);
    }
}

void scheduler_remove(Scheduler *scheduler, Sequence *sequence) {
    if (sequence->slot < 0) {
        return;
    }
    Slot *slot = &scheduler->slots[sequence->slot];
    if (slot == scheduler->prefilling) {
        scheduler->prefilling = NULL;
    } else if (slot->fed < slot->fed_limit) {
        scheduler->decoding--;
    }
    scheduler->listed_blocks -= (int64_t)slot->blocks.count;
    release_blocks(scheduler, slot);
    slot->sequence = NULL;
    ARRAY_PUSH(&scheduler->free_slots, sequence->slot);
    sequence->slot = -1;
}

static PrefixName next_name(const Slot *slot, const Sequence *sequence) {
    return prefix_name_after(slot->last_name,
                             sequence->tokens + (ptrdiff_t)slot->named_blocks * BLOCK_TOKENS);
}

static void share_prefix(Scheduler *scheduler, Slot *slot, const Sequence *sequence) {
    int32_t first_target = 1;
    while (first_target < sequence->token_count && !sequence->is_target[first_target]) {
        first_target++;
    }
    slot->shareable_blocks =
        scheduler->options.share_prefixes ? (first_target - 1) / BLOCK_TOKENS : 0;
    slot->last_name = (PrefixName){0};
    for (slot->named_blocks = 0; slot->named_blocks < slot->shareable_blocks;
         slot->named_blocks++) {
        PrefixName name = next_name(slot, sequence);
        int32_t block = cache_blocks_share(scheduler->cache, name);
        if (block == NO_BLOCK) {
            break;
        }
        ARRAY_PUSH(&slot->blocks, block);
        slot->last_name = name;
    }
}

static void publish_prefix(Scheduler *scheduler, Slot *slot) {
    for (; slot->named_blocks < MIN(slot->shareable_blocks, slot->fed / BLOCK_TOKENS);
         slot->named_blocks++) {
        slot->last_name = next_name(slot, slot->sequence);
        cache_blocks_publish(scheduler->cache, slot->blocks.items[slot->named_blocks],
                             slot->last_name);
    }
}

/* Makes the next sequence the prefilling one, if there is one and it has room. */
static bool admit(Scheduler *scheduler, ScheduledStep *scheduled) {
    const Geometry *limits = &scheduler->options.geometry;
    /* Rows that are only scored count too, or a few generating rows could wait behind millions. */
    bool batch_is_full = !scheduler->options.refill && scheduler->decoding > 0 &&
                         scheduler->batch_admissions >= limits->slots;
    if (scheduler->free_slots.count == 0 || batch_is_full) {
        return false;
    }
    if (!scheduler->waiting) {
        scheduler->waiting = scheduler->supply(scheduler->context);
    }
    Sequence *sequence = scheduler->waiting;
    if (!sequence) {
        return false;
    }
    int32_t index = scheduler->free_slots.items[scheduler->free_slots.count - 1];
    Slot *slot = &scheduler->slots[index];
    slot->fed_limit = sequence_fed_tokens(sequence);
    int64_t needed = divide_up(slot->fed_limit, BLOCK_TOKENS);
    share_prefix(scheduler, slot, sequence);
    if (needed - slot->named_blocks > cache_blocks_available(scheduler->cache) ||
        needed + scheduler->listed_blocks > limits->max_blocks) {
        release_blocks(scheduler, slot);
        return false;
    }
    while ((int64_t)slot->blocks.count < needed) {
        ARRAY_PUSH(&slot->blocks, cache_blocks_take(scheduler->cache));
    }
    slot->sequence = sequence;
    slot->fed = slot->named_blocks * BLOCK_TOKENS;
    sequence->slot = index;
    scheduled->shared_tokens += slot->fed;
    scheduler->free_slots.count--;
    scheduler->listed_blocks += needed;
    scheduler->batch_admissions = scheduler->decoding > 0 ? scheduler->batch_admissions + 1 : 1;
    scheduler->waiting = NULL;
    scheduler->prefilling = slot;
    return true;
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
    step->tokens[step->token_count++] =
        slot->fed < sequence->token_count ? sequence->tokens[slot->fed] : sequence->slot;
    slot->fed++;
}

static bool has_room_for_token(const Geometry *limits, const Step *step) {
    return step->token_count < limits->max_tokens && step->target_count < limits->max_targets;
}

/* Feeds tokens until `end` of them have been, or the step is full. */
static void add_span(Scheduler *scheduler, ScheduledStep *scheduled, Slot *slot, int32_t end) {
    Step *step = &scheduled->step;
    StepSpan span = {.first_token = step->token_count,
                     .first_position = slot->fed,
                     .first_block = step->block_count};
    while (slot->fed < end && has_room_for_token(&scheduler->options.geometry, step)) {
        feed_token(scheduled, slot);
    }
    span.token_count = slot->fed - span.first_position;
    step->spans[step->span_count++] = span;
    int32_t blocks = (int32_t)divide_up(slot->fed, BLOCK_TOKENS);
    memcpy(step->blocks + step->block_count, slot->blocks.items, (size_t)blocks * sizeof(int32_t));
    step->block_count += blocks;
}

/* Returns false once no more rows can be admitted. */
static bool add_given_tokens(Scheduler *scheduler, ScheduledStep *scheduled) {
    while (has_room_for_token(&scheduler->options.geometry, &scheduled->step)) {
        if (!scheduler->prefilling && !admit(scheduler, scheduled)) {
            return false;
        }
        Slot *slot = scheduler->prefilling;
        int32_t end = MIN(slot->sequence->token_count, slot->fed_limit);
        add_span(scheduler, scheduled, slot, end);
        publish_prefix(scheduler, slot);
        if (slot->fed == end) {
            scheduler->prefilling = NULL;
            scheduler->decoding += slot->fed < slot->fed_limit;
        }
    }
    return true;
}

static void add_generated_tokens(Scheduler *scheduler, ScheduledStep *scheduled) {
    for (int32_t index = 0; index < scheduler->options.geometry.slots; index++) {
        Slot *slot = &scheduler->slots[index];
        if (slot->sequence && slot != scheduler->prefilling) {
            add_span(scheduler, scheduled, slot, slot->fed + 1);
            scheduled->step.decode_count++;
            scheduler->decoding -= slot->fed == slot->fed_limit;
        }
    }
    scheduler->batch_rows = MAX(scheduler->batch_rows, scheduled->step.decode_count);
}

/* Only once the step is whole: no two of its spans may write to one block or slot. */
static void remove_fully_fed(Scheduler *scheduler) {
    for (int32_t index = 0; index < scheduler->options.geometry.slots; index++) {
        Slot *slot = &scheduler->slots[index];
        if (slot->sequence && slot->fed == slot->fed_limit) {
            scheduler_remove(scheduler, slot->sequence);
        }
    }
}

void scheduler_next(Scheduler *scheduler, ScheduledStep *scheduled) {
    Step *step = &scheduled->step;
    step->token_count = step->span_count = step->decode_count = 0;
    step->block_count = step->target_count = scheduled->shared_tokens = 0;

    if (scheduler->options.refill) {
        add_generated_tokens(scheduler, scheduled);
        (void)add_given_tokens(scheduler, scheduled);
    } else {
        if (scheduler->decoding == 0) {
            scheduler->batch_closed = false;
            scheduler->batch_rows = 0;
        }
        if (!scheduler->batch_closed) {
            scheduler->batch_closed = !add_given_tokens(scheduler, scheduled);
        }
        if (step->token_count == 0) {
            add_generated_tokens(scheduler, scheduled);
        }
    }
    scheduled->batch_rows = scheduler->batch_rows;
    remove_fully_fed(scheduler);
}
