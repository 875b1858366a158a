/* The engine against a device that only keeps books: its cache holds tokens, and it "draws" a hash
 * of all that a token can see there. A wrong block, slot or position changes some result.
 * Steps and tokens are checked with REQUIRE, since a ck_assert that passes writes to a file. */
#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"
#include "llmbatch/engine/engine.h"
#include "unit.h"

enum {
    ROWS = 120,
    LONGEST = 400,
    VOCAB = 200,
    STOP_TOKEN = 7,
    MOST_TARGETS = 512,
    MOST_SLOTS = 16,
    MOST_SNAPSHOTS = 5,
    SLAB_BLOCKS = 3
};

struct Device {
    SchedulerOptions options;
    int32_t *cache, *swap;
    int32_t slots[MOST_SLOTS];
    TargetSummary results[STEPS_IN_FLIGHT][MOST_TARGETS];
    int64_t submitted, awaited, mixed_steps, fed_tokens;
    uint64_t failure_period;
};

typedef struct {
    Sequence sequence;
    int32_t tokens[LONGEST];
    bool is_target[LONGEST];
    int32_t length, last_position, releases;
} Row;

typedef struct {
    Row rows[ROWS];
    int32_t supplied;
    int64_t evictions, swaps, rebuilt_tokens;
    int32_t most_running;
    StatePlan state;
    uint64_t failure_period; /* one target in so many has logits that are not finite; 0: none */
} Client;

static int32_t prediction(uint64_t seen) {
    return (int32_t)(seen % VOCAB);
}

static bool fails(uint64_t seen, uint64_t failure_period) {
    return failure_period > 0 && seen % failure_period == 0;
}

static int32_t first_seen(StatePool pool, int32_t position) {
    return pool.kind == STATE_WINDOW ? MAX(position - pool.window + 1, 0) : 0;
}

/* An entry of the cache also tells its table, and the arithmetic that made it. */
static int32_t entry_value(int32_t token, int32_t table, bool is_decoded) {
    return (token * MAX_BLOCK_TABLES + table) * 2 + is_decoded;
}

/* What the row's token at `position` must see. */
static uint64_t expected_view(const StatePlan *state, const Row *row, int32_t position) {
    const int32_t *tokens = row->tokens;
    uint64_t seen = 0;
    for (int32_t at = 0; state->slab_blocks > 0 && at <= position; at++) {
        seen += (uint64_t)tokens[at];
    }
    for (int32_t table = 0; table < state->table_count; table++) {
        for (int32_t at = first_seen(state->tables[table], position); at <= position; at++) {
            seen = random_key(
                seen, (uint64_t)entry_value(tokens[at], table, at >= row->sequence.token_count));
        }
    }
    return seen;
}

static int32_t *cache_entry(Device *device, const Step *step, const StepSpan *span, int32_t table,
                            int32_t at) {
    int32_t row = span->first_block + at / BLOCK_TOKENS;
    int32_t block = step->blocks[row * device->options.state.table_count + table];
    REQUIRE(block > 0 && block < device->options.cache_blocks);
    return &device->cache[block * BLOCK_TOKENS + at % BLOCK_TOKENS];
}

static int32_t allocated_blocks(const SchedulerOptions *options) {
    return options->cache_blocks + options->limits.snapshots * options->state.slab_blocks;
}

static int32_t *slab_entry(Device *device, int32_t first_block, int32_t at) {
    REQUIRE(first_block > 0 && first_block + SLAB_BLOCKS <= allocated_blocks(&device->options));
    return &device->cache[first_block * BLOCK_TOKENS + at];
}

/* A recurrent state is the sum of the tokens. It fills its slab, counting up from there. */
static void write_state(Device *device, int32_t first_block, uint32_t sum) {
    for (int32_t at = 0; at < device->options.state.slab_blocks * BLOCK_TOKENS; at++) {
        *slab_entry(device, first_block, at) = (int32_t)sum + at;
    }
}

static uint32_t read_state(Device *device, int32_t first_block) {
    int32_t sum = 0;
    for (int32_t at = 0; at < device->options.state.slab_blocks * BLOCK_TOKENS; at++) {
        sum = *slab_entry(device, first_block, 0);
        REQUIRE(*slab_entry(device, first_block, at) == sum + at);
    }
    return (uint32_t)sum;
}

/* `sums` gets the row's state after each token. */
static void store_span(Device *device, const Step *step, const StepSpan *span, uint32_t *sums) {
    bool is_decoded = span - step->spans < step->decode_count;
    REQUIRE(device->options.state.slab_blocks == 0 || is_decoded ||
            span->first_position % BLOCK_TOKENS == 0);
    uint32_t sum = span->first_position > 0 ? read_state(device, span->from_state) : 0;
    for (int32_t i = 0; i < span->token_count; i++) {
        int32_t token = step->tokens[span->first_token + i];
        token = token < 0 ? device->slots[slot_reference(token)] : token;
        for (int32_t table = 0; table < device->options.state.table_count; table++) {
            *cache_entry(device, step, span, table, span->first_position + i) =
                entry_value(token, table, is_decoded);
        }
        sum += (uint32_t)token;
        sums[span->first_token + i] = sum;
    }
    write_state(device, span->to_state, sum);
}

/* A wave's prefill spans run backwards, so that any which depend on each other go wrong. */
static void store_tokens(Device *device, const Step *step, uint32_t *sums) {
    for (int32_t i = 0; i < step->decode_count; i++) {
        store_span(device, step, &step->spans[i], sums);
    }
    for (int32_t wave = 0; wave < MAX_WAVES; wave++) {
        for (int32_t i = step->span_count - 1; i >= step->decode_count; i--) {
            if (step->spans[i].wave == wave) {
                store_span(device, step, &step->spans[i], sums);
            }
        }
    }
}

static uint64_t device_view(Device *device, const Step *step, const StepSpan *span,
                            int32_t position, uint32_t sum) {
    const StatePlan *state = &device->options.state;
    uint64_t seen = state->slab_blocks > 0 ? sum : 0;
    for (int32_t table = 0; table < state->table_count; table++) {
        for (int32_t at = first_seen(state->tables[table], position); at <= position; at++) {
            seen = random_key(seen, (uint64_t)*cache_entry(device, step, span, table, at));
        }
    }
    return seen;
}

static void swap(void *context, const Step *step) {
    Device *device = context;
    for (int32_t i = 0; i < step->swap_in_count + step->swap_out_count; i++) {
        BlockMove move = step->moves[i];
        REQUIRE(move.swap_block > 0 && move.swap_block < device->options.swap_blocks);
        int32_t *cached = device->cache + (ptrdiff_t)move.cache_block * BLOCK_TOKENS;
        int32_t *swapped = device->swap + (ptrdiff_t)move.swap_block * BLOCK_TOKENS;
        bool is_inward = i < step->swap_in_count;
        memcpy(is_inward ? cached : swapped, is_inward ? swapped : cached,
               BLOCK_TOKENS * sizeof *cached);
    }
}

static void submit(Device *device, const Step *step, ForwardPass *pass, void *context) {
    (void)pass, (void)context;
    const StepLimits *limits = &device->options.limits;
    REQUIRE(step->token_count <= limits->max_tokens && step->span_count <= limits->max_spans &&
            step->block_count <= limits->max_blocks && step->target_count <= limits->max_targets);
    REQUIRE(device->submitted - device->awaited < STEPS_IN_FLIGHT);
    device->mixed_steps += step->decode_count > 0 && step->decode_count < step->span_count;
    device->fed_tokens += step->token_count;
    uint32_t sums[MOST_TARGETS];
    store_tokens(device, step, sums);
    TargetSummary *results = device->results[device->submitted++ % STEPS_IN_FLIGHT];
    const StepSpan *span = step->spans;
    for (int32_t i = 0; i < step->target_count; i++) {
        const StepTarget *target = &step->targets[i];
        while (target->source >= span->first_token + span->token_count) {
            span++;
        }
        int32_t position = span->first_position + target->source - span->first_token;
        uint64_t seen = device_view(device, step, span, position, sums[target->source]);
        results[i] = (TargetSummary){.token = target->token, .entropy = (float)(seen >> 40)};
        if (fails(seen, device->failure_period)) {
            results[i].token = NO_TOKEN;
            device->slots[target->slot] = 0;
        } else if (target->token == NO_TOKEN) {
            results[i].token = device->slots[target->slot] = prediction(seen ^ target->key);
        }
    }
}

static bool await_step(Device *device, StepResults *results, Error *error) {
    (void)error;
    static const float logprobs[MOST_TARGETS];
    static const int32_t ids[MOST_TARGETS];
    *results = (StepResults){.summaries = device->results[device->awaited++ % STEPS_IN_FLIGHT],
                             .top_ids = ids,
                             .logprobs = logprobs};
    return true;
}

static Sequence *supply(void *context) {
    Client *client = context;
    return client->supplied < ROWS ? &client->rows[client->supplied++].sequence : NULL;
}

static int32_t next_target(const Row *row) {
    int32_t position = row->last_position + 1;
    while (position < row->sequence.token_count && !row->is_target[position]) {
        position++;
    }
    return position;
}

static bool take_target(void *context, Sequence *sequence, const Target *target) {
    const Client *client = context;
    Row *row = (Row *)sequence;
    REQUIRE(row->releases == 0);
    REQUIRE(target->position == next_target(row));
    row->last_position = target->position;
    uint64_t seen = expected_view(&client->state, row, target->position - 1);
    REQUIRE(!fails(seen, client->failure_period));
    REQUIRE(target->summary.entropy == (float)(seen >> 40));
    bool is_drawn = target->position >= sequence->token_count;
    if (is_drawn) {
        uint64_t key = random_key(sequence->key, (uint64_t)target->position);
        row->tokens[row->length++] = prediction(seen ^ key);
    }
    REQUIRE(target->summary.token == row->tokens[target->position]);
    return is_drawn && sequence->can_stop && target->summary.token == STOP_TOKEN;
}

static void release(void *context, Sequence *sequence) {
    (void)context;
    ((Row *)sequence)->releases++;
}

static void count_step(void *context, const ScheduledStep *step) {
    Client *client = context;
    client->evictions += step->evictions;
    client->swaps += step->swaps;
    client->rebuilt_tokens += step->rebuilt_given + step->rebuilt_generated;
    client->most_running = MAX(client->most_running, step->running_rows);
}

static int32_t pick(uint64_t *key, int32_t low, int32_t high) {
    *key = random_key(*key, 0);
    return low + (int32_t)(*key % (uint64_t)(high - low + 1));
}

/* Rows start with one of three stems, so that prefixes meet. */
static void make_row(Row *row, uint64_t key) {
    bool generates = pick(&key, 0, 2) > 0;
    row->length = pick(&key, 2, LONGEST / 2);
    int32_t stem = pick(&key, 0, 2);
    int32_t stem_length = pick(&key, 0, row->length);
    int32_t first_target = pick(&key, 1, generates ? 4 * row->length : row->length - 1);
    for (int32_t i = 0; i < row->length; i++) {
        row->tokens[i] = i < stem_length ? (stem + i) % VOCAB : pick(&key, 0, VOCAB - 1);
        row->is_target[i] = i == first_target || (i > first_target && pick(&key, 0, 3) > 0);
    }
    row->sequence = (Sequence){.tokens = row->tokens,
                               .is_target = row->is_target,
                               .token_count = row->length,
                               .max_new_tokens = generates ? pick(&key, 1, LONGEST / 2) : 0,
                               .can_stop = generates,
                               .common_tokens = pick(&key, 0, 1) * row->length,
                               .stem_tokens = row->length / 2 * (row->length % 2),
                               .key = key};
}

static const StatePlan state_plans[] = {
    {.tables = {{STATE_PAGED, 0}}, .table_count = 1},
    {.tables = {{STATE_WINDOW, 70}}, .table_count = 1},
    {.tables = {{STATE_WINDOW, 64}, {STATE_PAGED, 0}, {STATE_WINDOW, 5}}, .table_count = 3},
    {.tables = {{STATE_PAGED, 0}}, .table_count = 1, .slab_blocks = SLAB_BLOCKS},
};

static SchedulerOptions pick_options(uint64_t key, const StatePlan *state) {
    int32_t slots = pick(&key, 1, MOST_SLOTS);
    int32_t least_tokens = state->slab_blocks > 0 ? BLOCK_TOKENS : slots;
    int32_t tokens = pick(&key, least_tokens, MOST_TARGETS);
    int32_t row_blocks = (int32_t)divide_up(LONGEST, BLOCK_TOKENS);
    SchedulerOptions options = {.limits = {.max_tokens = tokens,
                                           .max_length = LONGEST,
                                           .slots = slots,
                                           .block_tables = state->table_count},
                                .state = *state,
                                .share_prefixes = true};
    options.limits.max_spans = pick(&key, slots, 3 * slots);
    options.limits.max_blocks = pick(&key, row_blocks, row_blocks * slots);
    options.limits.max_targets = pick(&key, least_tokens, tokens);
    int32_t least = (int32_t)state_row_blocks(state, LONGEST) + 1;
    options.cache_blocks = least + pick(&key, 0, 1) * pick(&key, 0, 4 * least);
    options.swap_blocks = pick(&key, 0, 1) * pick(&key, 2, 3 * least);
    options.refill = pick(&key, 0, 1);
    options.limits.snapshots = state->slab_blocks > 0 ? pick(&key, 2, MOST_SNAPSHOTS) : 0;
    return options;
}

static Client *make_client(uint64_t seed, const SchedulerOptions *options) {
    Client *client = NEW(Client);
    client->state = options->state;
    for (uint64_t i = 0; i < ROWS; i++) {
        make_row(&client->rows[i], random_key(seed, i));
    }
    return client;
}

/* Returns the tokens that it fed. */
static int64_t run_client(Client *client, SchedulerOptions options) {
    Device device = {.options = options,
                     .failure_period = client->failure_period,
                     .cache = NEW_ARRAY(int32_t, allocated_blocks(&options) * BLOCK_TOKENS),
                     .swap = NEW_ARRAY(int32_t, options.swap_blocks * BLOCK_TOKENS)};
    Backend backend = {.submit = submit, .wait = await_step};
    Blueprint blueprint = {.report = {.top_count = 1}};
    Engine engine = {.backend = &backend,
                     .device = &device,
                     .swap = swap,
                     .model = &device,
                     .blueprint = &blueprint,
                     .options = options};
    EngineClient hooks = {client, supply, take_target, release, count_step};
    Error error;
    assert_ok(engine_lead(&engine, &hooks, &error), error);
    ck_assert(options.refill || device.mixed_steps == 0);
    free(device.cache);
    free(device.swap);
    return device.fed_tokens;
}

static void assert_ran_whole(const Row *row) {
    const Sequence *sequence = &row->sequence;
    bool stopped = sequence->can_stop && row->tokens[row->length - 1] == STOP_TOKEN;
    ck_assert_int_eq(row->releases, 1);
    ck_assert_int_eq(sequence->state, stopped ? SEQUENCE_STOPPED : SEQUENCE_COMPLETE);
    ck_assert(stopped || next_target(row) == sequence->token_count + sequence->max_new_tokens);
}

static int64_t run_rows(uint64_t seed, SchedulerOptions options) {
    Client *client = make_client(seed, &options);
    int64_t fed = run_client(client, options);
    for (const Row *row = client->rows; row < client->rows + ROWS; row++) {
        assert_ran_whole(row);
    }
    free(client);
    return fed;
}

START_TEST(every_row_sees_its_own_tokens_under_any_limits) {
    const StatePlan *state = &state_plans[(size_t)_i % COUNT_OF(state_plans)];
    (void)run_rows((uint64_t)_i, pick_options((uint64_t)_i, state));
}
END_TEST

START_TEST(a_row_that_fails_ends_there_and_harms_no_other) {
    SchedulerOptions options =
        pick_options((uint64_t)_i, &state_plans[(size_t)_i % COUNT_OF(state_plans)]);
    Client *client = make_client((uint64_t)_i, &options);
    client->failure_period = 211;
    (void)run_client(client, options);
    int failed = 0;
    for (const Row *row = client->rows; row < client->rows + ROWS; row++) {
        if (row->sequence.state == SEQUENCE_NOT_FINITE) {
            uint64_t seen = expected_view(&client->state, row, next_target(row) - 1);
            ck_assert(row->releases == 1 && fails(seen, client->failure_period));
            failed++;
        } else {
            assert_ran_whole(row);
        }
    }
    ck_assert(failed > 0 && failed < ROWS);
    free(client);
}
END_TEST

START_TEST(shared_prefixes_are_not_computed_again) {
    SchedulerOptions options = pick_options(0, &state_plans[_i]);
    options.cache_blocks = 600;
    int64_t with = run_rows(0, options);
    options.share_prefixes = false;
    ck_assert_int_lt(with, run_rows(0, options) - 10 * BLOCK_TOKENS);
}
END_TEST

enum { SYSTEM_TOKENS = BLOCK_TOKENS, PROMPT_TOKENS = 2 * BLOCK_TOKENS + 3, COMPLETIONS = 3 };

static void make_completion(Row *row, int32_t number, int32_t answer_tokens) {
    *row = (Row){.length = PROMPT_TOKENS};
    for (int32_t i = 0; i < PROMPT_TOKENS; i++) {
        row->tokens[i] = i < SYSTEM_TOKENS ? i : number / COMPLETIONS;
    }
    row->sequence = (Sequence){.tokens = row->tokens,
                               .is_target = row->is_target,
                               .token_count = PROMPT_TOKENS,
                               .max_new_tokens = answer_tokens,
                               .can_stop = answer_tokens > 1,
                               .common_tokens = (number + 1) % COMPLETIONS > 0 ? PROMPT_TOKENS : 0,
                               .key = (uint64_t)number};
}

/* The first cases have room for everything, and the others evict. */
START_TEST(completions_share_a_recurrent_state) {
    SchedulerOptions options = pick_options((uint64_t)_i, &state_plans[3]);
    bool has_room = _i < 8;
    if (has_room) {
        options.cache_blocks = 600;
        options.limits.max_tokens = options.limits.max_targets = MOST_TARGETS;
        options.limits.max_spans = options.limits.max_blocks = 100;
    }
    Client *client = make_client(0, &options);
    for (int32_t i = 0; i < ROWS; i++) {
        make_completion(&client->rows[i], i, has_room ? 1 : LONGEST / 2);
    }
    int64_t fed = run_client(client, options);
    for (const Row *row = client->rows; row < client->rows + ROWS; row++) {
        assert_ran_whole(row);
    }
    /* Only the second prompt shows where the system prompt ends, so that is computed twice. */
    int64_t least = 2 * SYSTEM_TOKENS + ROWS / COMPLETIONS * BLOCK_TOKENS +
                    ROWS * (PROMPT_TOKENS % BLOCK_TOKENS);
    ck_assert(!has_room || fed == least);
    free(client);
}
END_TEST

/* Short prompts, and answers that stop at a mean of VOCAB tokens unless `can_stop` is false. */
static Client *run_answers(SchedulerOptions options, bool can_stop) {
    Client *client = make_client(1, &options);
    for (Row *row = client->rows; row < client->rows + ROWS; row++) {
        row->length = row->sequence.token_count = 2;
        row->is_target[1] = false;
        row->sequence.max_new_tokens = LONGEST - 2;
        row->sequence.can_stop = can_stop;
    }
    (void)run_client(client, options);
    for (const Row *row = client->rows; row < client->rows + ROWS; row++) {
        assert_ran_whole(row);
    }
    return client;
}

/* Four rows of the greatest length fill the cache. */
static SchedulerOptions tight_options(bool refill) {
    return (SchedulerOptions){.limits = {.max_tokens = MOST_TARGETS,
                                         .max_spans = 4 * MOST_SLOTS,
                                         .max_blocks = 1000,
                                         .max_targets = MOST_TARGETS,
                                         .max_length = LONGEST,
                                         .slots = MOST_SLOTS,
                                         .block_tables = 1},
                              .state = state_plans[0],
                              .cache_blocks = 4 * (int32_t)divide_up(LONGEST, BLOCK_TOKENS) + 1,
                              .refill = refill};
}

static SchedulerOptions tight_recurrent_options(bool refill) {
    SchedulerOptions options = tight_options(refill);
    options.state = state_plans[3];
    options.limits.snapshots = 2;
    options.cache_blocks += 4 * SLAB_BLOCKS;
    return options;
}

START_TEST(rows_take_cache_on_demand_and_do_not_thrash) {
    Client *client = run_answers(tight_options(_i), true);
    int64_t generated = 0;
    for (const Row *row = client->rows; row < client->rows + ROWS; row++) {
        generated += row->length - row->sequence.token_count;
    }
    ck_assert_int_gt(client->most_running, 8);
    ck_assert_int_gt(client->rebuilt_tokens, 0);
    ck_assert_int_lt(client->evictions, ROWS / 2);
    ck_assert_int_lt(client->rebuilt_tokens, generated / 4);
    free(client);
}
END_TEST

START_TEST(swapped_rows_compute_nothing_again) {
    SchedulerOptions options = _i < 2 ? tight_options(_i) : tight_recurrent_options(_i % 2);
    options.swap_blocks = 200;
    Client *client = run_answers(options, true);
    ck_assert_int_gt(client->swaps, 0);
    ck_assert_int_eq(client->rebuilt_tokens, 0);
    free(client);
}
END_TEST

START_TEST(rows_of_known_length_are_never_evicted) {
    Client *client = run_answers(tight_options(_i), false);
    ck_assert_int_eq(client->most_running, 4);
    ck_assert_int_eq(client->evictions, 0);
    free(client);
}
END_TEST

/* Prompts differ only by their first token. */
static void make_prompt(Row *row, int32_t first_token, int32_t length, int32_t answer_tokens) {
    *row = (Row){.length = length, .tokens = {first_token}};
    row->sequence = (Sequence){.tokens = row->tokens,
                               .is_target = row->is_target,
                               .token_count = length,
                               .max_new_tokens = answer_tokens};
}

/* Long prompts come first, and leave blocks all over the cache that the prefix cache would keep.
 * The short rows that follow have one block beside their slab. */
START_TEST(blocks_that_held_tokens_serve_states_again) {
    SchedulerOptions options = tight_recurrent_options(_i);
    Client *client = make_client(1, &options);
    for (int32_t i = 0; i < ROWS; i++) {
        make_prompt(&client->rows[i], i, i < ROWS / 2 ? LONGEST - 10 : 2, 10);
    }
    (void)run_client(client, options);
    for (const Row *row = client->rows; row < client->rows + ROWS; row++) {
        assert_ran_whole(row);
    }
    ck_assert_int_eq(client->most_running, (options.cache_blocks - 1) / (SLAB_BLOCKS + 1));
    ck_assert_int_eq(client->evictions, 0);
    free(client);
}
END_TEST

/* One row runs at a time, in a cache that is nearly all slabs, and two stems take turns. */
START_TEST(idle_prefixes_stay_while_slabs_are_plenty) {
    enum { STEM_TOKENS = 5 * BLOCK_TOKENS };
    SchedulerOptions options = tight_recurrent_options(true);
    options.limits.max_spans = 1;
    options.share_prefixes = true;
    Client *client = make_client(1, &options);
    for (int32_t i = 0; i < ROWS; i++) {
        make_prompt(&client->rows[i], i % 2, STEM_TOKENS + 1, 1);
        client->rows[i].sequence.stem_tokens = STEM_TOKENS;
    }
    ck_assert_int_eq(run_client(client, options), 2 * STEM_TOKENS + ROWS);
    free(client);
}
END_TEST

START_TEST(a_row_that_cannot_run_comes_back_and_holds_up_no_other) {
    SchedulerOptions options = pick_options(0, &state_plans[0]);
    Client *client = make_client(0, &options);
    Row *rows = client->rows;
    rows[0].sequence.token_count = 0;
    rows[40].sequence.max_new_tokens = 0;
    memset(rows[40].is_target, 0, sizeof rows[40].is_target);
    rows[ROWS - 1].sequence.max_new_tokens = LONGEST;
    (void)run_client(client, options);
    for (int i = 0; i < ROWS; i++) {
        if (i == 0 || i == 40 || i == ROWS - 1) {
            ck_assert(rows[i].releases == 1 && rows[i].sequence.state == SEQUENCE_REFUSED);
        } else {
            assert_ran_whole(&rows[i]);
        }
    }
    free(client);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, every_row_sees_its_own_tokens_under_any_limits, 0, 64);
    tcase_add_loop_test(tests, a_row_that_fails_ends_there_and_harms_no_other, 64, 80);
    tcase_add_loop_test(tests, shared_prefixes_are_not_computed_again, 0, 4);
    tcase_add_loop_test(tests, completions_share_a_recurrent_state, 0, 32);
    tcase_add_loop_test(tests, rows_take_cache_on_demand_and_do_not_thrash, 0, 2);
    tcase_add_loop_test(tests, swapped_rows_compute_nothing_again, 0, 4);
    tcase_add_loop_test(tests, rows_of_known_length_are_never_evicted, 0, 2);
    tcase_add_loop_test(tests, blocks_that_held_tokens_serve_states_again, 0, 2);
    tcase_add_test(tests, idle_prefixes_stay_while_slabs_are_plenty);
    tcase_add_test(tests, a_row_that_cannot_run_comes_back_and_holds_up_no_other);
    return "engine";
}
