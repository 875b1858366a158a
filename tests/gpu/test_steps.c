/* Whole steps of a one-layer model: slots, steps in flight, graphs, and the promise of equal bits.
 */
#include "rig.h"

enum { TOP_COUNT = 8, DRAWS = 5, TEMPERATURES = 2, GENERATED = 4, LONGEST_PROMPT = 700 };
enum { ROW_BLOCKS = (LONGEST_PROMPT + GENERATED) / BLOCK_TOKENS + 1 };

typedef struct {
    Rig rig;
    Matrix *table, *qkv, *out, *down;
    GatedLinear mlp;
    ResidualNorm stream;
    Attention attention;
    void *attended, *gated;
} Model;

typedef struct {
    int32_t batch_rows, step_tokens;
    bool use_graphs;
} Schedule;

typedef struct {
    TargetSummary summary;
    int32_t ids[TOP_COUNT];
    float logprobs[TOP_COUNT];
    /* Zeros, unless the Blueprint has draws, and then it has temperatures too. */
    int32_t draw_ids[DRAWS];
    float draw_logprobs[DRAWS], log_normalizers[TEMPERATURES];
} Result;

/* How a row's generated tokens are fed back. */
typedef struct {
    const Result
        *replayed; /* as the ids that this earlier run drew; without it, from their slots */
    bool as_prefill;
} Feed;

typedef struct {
    Model model;
    Step step;
    int32_t rows;
    Feed feed;
    Result *results;                 /* [rows, GENERATED] */
    int32_t *homes[STEPS_IN_FLIGHT]; /* where each target's result goes */
    int32_t target_counts[STEPS_IN_FLIGHT];
    int32_t submitted, awaited;
} Job;

static void forward(void *context, const DeviceStep *step) {
    Model *model = context;
    const Backend *backend = model->rig.backend;
    Device *device = model->rig.device;
    const void *normed = model->stream.normed;
    backend->embed_norm(device, step, model->table, 1, &model->stream);
    backend->linear(device, step, normed, model->qkv, model->attention.qkv);
    backend->rope_store(device, step, &model->attention);
    backend->attend(device, step, &model->attention, model->attended);
    backend->linear_add_norm(device, step, model->attended, model->out, NULL, &model->stream);
    backend->gated_linear(device, step, normed, &model->mlp, model->gated);
    backend->linear_add_norm(device, step, model->gated, model->down, NULL, &model->stream);
    backend->select(device, step, normed, model->table);
}

static Model model_open(Side side, Blueprint blueprint, Schedule schedule) {
    blueprint.report.top_count = TOP_COUNT;
    blueprint.limits.max_tokens = MAX(schedule.step_tokens, schedule.batch_rows);
    blueprint.limits.max_spans = blueprint.limits.max_targets = schedule.batch_rows;
    blueprint.limits.max_blocks = schedule.batch_rows * ROW_BLOCKS;
    blueprint.limits.max_length = LONGEST_PROMPT + GENERATED;
    Model model = {.rig = rig_open(side, TYPE_BFLOAT16, blueprint, schedule.use_graphs)};
    const Rig *rig = &model.rig;
    int64_t tokens = blueprint.limits.max_tokens;
    int64_t hidden = blueprint.hidden_size;
    const AttentionShape *heads = &blueprint.shapes[0].attention;
    const MlpShape *mlp = &blueprint.shapes[1].mlp;
    int64_t query_width = attention_output_width(heads);
    model.table = rig_random_matrix(rig, USE_HEAD, 1, rig_id_count(rig), hidden);
    model.qkv = rig_random_matrix(rig, USE_LINEAR, 2, attention_qkv_width(heads), hidden);
    model.out = rig_random_matrix(rig, USE_ADDEND, 3, hidden, query_width);
    model.mlp = (GatedLinear){
        *mlp, rig_random_matrix(rig, USE_GATED, 4, 2 * (int64_t)mlp->width, hidden), NULL};
    model.down = rig_random_matrix(rig, USE_ADDEND, 5, hidden, mlp->width);
    int64_t row_bytes = tokens * number_type_size(rig->type);
    model.stream =
        (ResidualNorm){rig->backend->allocate(rig->device, tokens * hidden * 4),
                       rig->backend->allocate(rig->device, row_bytes * hidden),
                       rig_random_tensor(rig, TYPE_FLOAT32, 6, hidden, 1).data, .epsilon = 1e-5F};
    int32_t blocks = blueprint.limits.max_blocks + 1;
    model.attention = (Attention){
        .shape = *heads,
        .qkv = rig->backend->allocate(rig->device, row_bytes * attention_qkv_width(heads)),
        .kv_cache = rig->backend->allocate(rig->device, blocks * attention_block_values(heads) *
                                                            number_type_size(rig->type)),
        .cache_blocks = blocks,
        .rope_frequencies = rig_random_tensor(rig, TYPE_FLOAT32, 7, heads->head_size, 0.1F).data,
        .rope_scale = 1};
    model.attended = rig->backend->allocate(rig->device, row_bytes * query_width);
    model.gated = rig->backend->allocate(rig->device, row_bytes * mlp->width);
    return model;
}

static int32_t prompt_length(int32_t row) {
    return row % 16 == 2 ? LONGEST_PROMPT - row % 200 : 1 + row * 37 % 90;
}

static void collect(Job *job) {
    int flight = job->awaited++ % STEPS_IN_FLIGHT;
    StepResults results = rig_wait(&job->model.rig);
    for (int64_t i = 0; rig_shard() == 0 && i < job->target_counts[flight]; i++) {
        Result *result = &job->results[job->homes[flight][i]];
        result->summary = results.summaries[i];
        memcpy(result->ids, results.top_ids + i * TOP_COUNT, sizeof result->ids);
        memcpy(result->logprobs, results.logprobs + i * TOP_COUNT, sizeof result->logprobs);
        if (job->model.rig.blueprint.report.draw_count > 0) {
            memcpy(result->draw_ids, results.draw_ids + i * DRAWS, sizeof result->draw_ids);
            memcpy(result->draw_logprobs, results.draw_logprobs + i * DRAWS,
                   sizeof result->draw_logprobs);
            memcpy(result->log_normalizers, results.log_normalizers + i * TEMPERATURES,
                   sizeof result->log_normalizers);
        }
    }
}

static void flush(Job *job) {
    if (job->step.token_count > 0) {
        job->target_counts[job->submitted++ % STEPS_IN_FLIGHT] = job->step.target_count;
        job->model.rig.backend->submit(job->model.rig.device, &job->step, forward, &job->model);
        step_clear(&job->step);
    }
    if (job->submitted - job->awaited == STEPS_IN_FLIGHT) {
        collect(job);
    }
}

static int32_t add_span(Job *job, int32_t slot, int32_t position, int32_t count) {
    int32_t blocks[ROW_BLOCKS];
    for (int32_t i = 0; i < ROW_BLOCKS; i++) {
        blocks[i] = 1 + i * job->model.rig.blueprint.limits.slots + slot;
    }
    return step_add_span(&job->step, position, count, NULL, blocks);
}

static void add_target(Job *job, int32_t row, int32_t slot, int32_t generated) {
    int32_t home = row * GENERATED + generated;
    job->homes[job->submitted % STEPS_IN_FLIGHT][job->step.target_count] = home;
    job->step.targets[job->step.target_count++] = (StepTarget){
        .key = random_key(1, (uint64_t)home),
        .source = job->step.token_count - 1,
        .token = job->feed.replayed ? job->feed.replayed[home].summary.token : NO_TOKEN,
        .slot = slot,
        .sampling = {row % 3 ? 1 : 0, 0, row == 4 ? 0.5F : 1, 0}};
}

static void add_prompt(Job *job, int32_t row, int32_t slot) {
    const Blueprint *blueprint = &job->model.rig.blueprint;
    for (int32_t done = 0; done < prompt_length(row);) {
        if (job->step.token_count == blueprint->limits.max_tokens) {
            flush(job);
        }
        int32_t count =
            MIN(prompt_length(row) - done, blueprint->limits.max_tokens - job->step.token_count);
        int32_t *tokens = job->step.tokens + add_span(job, slot, done, count);
        for (int32_t i = 0; i < count; i++, done++) {
            tokens[i] = (int32_t)(random_key((uint64_t)row, (uint64_t)done) %
                                  (uint64_t)blueprint->head.vocab_size);
        }
    }
    add_target(job, row, slot, 0);
}

static void run_batch(Job *job, int32_t first_row, int32_t count) {
    for (int32_t slot = 0; slot < count; slot++) {
        add_prompt(job, first_row + slot, slot);
    }
    flush(job);
    for (int32_t generated = 1; generated < GENERATED; generated++) {
        for (int32_t slot = 0; slot < count; slot++) {
            int32_t row = first_row + slot;
            int32_t at = add_span(job, slot, prompt_length(row) + generated - 1, 1);
            const Result *replayed = job->feed.replayed;
            job->step.tokens[at] = replayed
                                       ? replayed[row * GENERATED + generated - 1].summary.token
                                       : slot_reference(slot);
            job->step.decode_count += !job->feed.as_prefill;
            add_target(job, row, slot, generated);
        }
        flush(job);
    }
}

/* The caller frees the results. */
static Result *generate(Side side, Blueprint blueprint, int32_t rows, Schedule schedule,
                        Feed feed) {
    Job job = {.model = model_open(side, blueprint, schedule),
               .feed = feed,
               .results = NEW_ARRAY(Result, rows * GENERATED)};
    job.step = step_create(&job.model.rig.blueprint);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        job.homes[i] = NEW_ARRAY(int32_t, schedule.batch_rows);
    }
    for (int32_t row = 0; row < rows; row += schedule.batch_rows) {
        run_batch(&job, row, MIN(schedule.batch_rows, rows - row));
    }
    while (job.awaited < job.submitted) {
        collect(&job);
    }
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        free(job.homes[i]);
    }
    step_free(&job.step);
    rig_close(&job.model.rig);
    group_broadcast(rig_group(), job.results, (size_t)rows * GENERATED * sizeof(Result));
    return job.results;
}

static const Blueprint narrow = {
    .hidden_size = 576,
    .shapes = {{SUBLAYER_ATTENTION, .attention = {9, 3, 64, 64, 0, 0.1F, 0}},
               {SUBLAYER_MLP, .mlp = {1536, GATE_SILU}}},
    .shape_count = 2,
    .head.vocab_size = 5003};

/* A wrong token from a slot would change a logprob by about its spread, 0.5, and not by 0.02. */
START_TEST(generated_tokens_score_alike_on_the_cpu) {
    enum { ROWS = 11 };
    Result *found = generate(TESTED, narrow, ROWS, (Schedule){16, 512, true}, (Feed){0});
    Result *expected =
        generate(REFERENCE, narrow, ROWS, (Schedule){16, 512, false}, (Feed){found, true});
    for (int i = 0; i < ROWS * GENERATED; i++) {
        expect(fabsf(found[i].summary.logprob - expected[i].summary.logprob) < 0.02F,
               "target %d has logprob %g, not %g", i, found[i].summary.logprob,
               expected[i].summary.logprob);
    }
    free(expected);
    free(found);
}
END_TEST

START_TEST(an_id_and_its_slot_give_the_same_bits_in_either_kind_of_span) {
    enum { ROWS = 11 };
    const Schedule schedule = {16, 512, true};
    Result *from_slots = generate(TESTED, narrow, ROWS, schedule, (Feed){NULL, _i});
    Result *from_ids = generate(TESTED, narrow, ROWS, schedule, (Feed){from_slots, _i});
    expect_same_bits("results", from_ids, from_slots,
                     ROWS * GENERATED * (int64_t)sizeof(Result) / 4);
    free(from_ids);
    free(from_slots);
}
END_TEST

static void expect_equal_runs(Blueprint blueprint, int32_t rows, const Schedule *schedules,
                              size_t count) {
    Result *expected = generate(TESTED, blueprint, rows, schedules[0], (Feed){0});
    for (size_t i = 1; i < count; i++) {
        /* Small batches take only the first rows, to keep the test short. */
        int32_t some = MIN(rows, 5 * schedules[i].batch_rows);
        Result *found = generate(TESTED, blueprint, some, schedules[i], (Feed){0});
        expect_same_bits("results", found, expected,
                         (int64_t)some * GENERATED * (int64_t)sizeof(Result) / 4);
        free(found);
    }
    free(expected);
}

START_TEST(bits_survive_any_schedule) {
    const Schedule schedules[] = {{37, 4096, false}, {21, 900, true}, {1, 333, true}};
    expect_equal_runs(narrow, 37, schedules, COUNT_OF(schedules));
}
END_TEST

START_TEST(draws_normalizers_and_capped_logits_survive_any_schedule) {
    Blueprint blueprint = narrow;
    blueprint.report.draw_count = DRAWS;
    blueprint.report.temperatures = (Temperatures){TEMPERATURES, {0.7, 2}};
    blueprint.head.logit_cap = 2;
    /* The second's last batch is padded, from 5 rows to 8. */
    const Schedule schedules[] = {{21, 4096, false}, {16, 900, true}, {1, 333, true}};
    expect_equal_runs(blueprint, 21, schedules, COUNT_OF(schedules));
}
END_TEST

START_TEST(bits_survive_any_schedule_at_the_width_of_llama_3_8b) {
    const Blueprint wide = {
        .hidden_size = 4096,
        .shapes = {{SUBLAYER_ATTENTION, .attention = {32, 8, 128, 128, 0, 0.1F, 0}},
                   {SUBLAYER_MLP, .mlp = {14336, GATE_SILU}}},
        .shape_count = 2,
        .head.vocab_size = 128256};
    const Schedule schedules[] = {{1024, 8192, true}, {1000, 3000, false}, {600, 1500, true},
                                  {300, 850, true},   {150, 450, false},   {50, 100, true},
                                  {20, 20, false},    {1, 7, true}};
    expect_equal_runs(wide, 1024, schedules, COUNT_OF(schedules));
}
END_TEST

const char *rig_suite(TCase *tests) {
    tcase_add_test(tests, generated_tokens_score_alike_on_the_cpu);
    if (rig_runs_all()) {
        tcase_add_loop_test(tests, an_id_and_its_slot_give_the_same_bits_in_either_kind_of_span, 0,
                            2);
        tcase_add_test(tests, bits_survive_any_schedule);
        tcase_add_test(tests, draws_normalizers_and_capped_logits_survive_any_schedule);
    }
    if (rig_runs_all() && rig_has_gpu() && rig_shards() == 1) {
        tcase_add_test(tests, bits_survive_any_schedule_at_the_width_of_llama_3_8b);
    }
    return "steps";
}
