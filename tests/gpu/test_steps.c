/* Whole steps of a one-layer model: slots, steps in flight, graphs, and the promise of equal bits.
 */
#include "rig.h"

enum { TOP_COUNT = 8, DRAWS = 5, TEMPERATURES = 2, GENERATED = 4, LONGEST_PROMPT = 700 };
enum { ROW_BLOCKS = (LONGEST_PROMPT + GENERATED) / BLOCK_TOKENS + 1 };

typedef struct {
    Rig rig;
    Matrix *table, *qkv, *out, *gate_up, *down;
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
    /* Zeros, unless the Geometry has draws, and then it has temperatures too. */
    int32_t draw_ids[DRAWS];
    float draw_logprobs[DRAWS], log_normalizers[TEMPERATURES];
} Result;

typedef struct {
    Model model;
    Step step;
    int32_t rows;
    /* With this, a row's generated tokens are given, as an earlier run drew them. */
    const Result *replayed;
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
    backend->embed_norm(device, step, model->table, &model->stream);
    backend->linear(device, step, normed, model->qkv, model->attention.qkv);
    backend->rope_store(device, step, &model->attention);
    backend->attend(device, step, &model->attention, model->attended);
    backend->linear_add_norm(device, step, model->attended, model->out, NULL, &model->stream);
    backend->gated_linear(device, step, normed, model->gate_up, NULL, model->gated);
    backend->linear_add_norm(device, step, model->gated, model->down, NULL, &model->stream);
    backend->select(device, step, normed, model->table);
}

static Model model_open(Side side, Geometry geometry, Schedule schedule) {
    geometry.top_count = TOP_COUNT;
    geometry.max_tokens = MAX(schedule.step_tokens, schedule.batch_rows);
    geometry.max_spans = geometry.max_targets = schedule.batch_rows;
    geometry.max_blocks = schedule.batch_rows * ROW_BLOCKS;
    geometry.max_length = LONGEST_PROMPT + GENERATED;
    Model model = {.rig = rig_open(side, TYPE_BFLOAT16, geometry, schedule.use_graphs)};
    const Rig *rig = &model.rig;
    int64_t tokens = geometry.max_tokens;
    int64_t hidden = geometry.hidden_size;
    int64_t query_width = (int64_t)geometry.query_heads * geometry.head_size;
    int64_t kv_width = 2 * (int64_t)geometry.kv_heads * geometry.head_size;
    model.table = rig_random_matrix(rig, 1, rig_id_count(rig), hidden);
    model.qkv = rig_random_matrix(rig, 2, query_width + kv_width, hidden);
    model.out = rig_random_matrix(rig, 3, hidden, query_width);
    model.gate_up = rig_random_matrix(rig, 4, 2 * (int64_t)geometry.mlp_size, hidden);
    model.down = rig_random_matrix(rig, 5, hidden, geometry.mlp_size);
    int64_t row_bytes = tokens * number_type_size(rig->type);
    model.stream =
        (ResidualNorm){rig->backend->allocate(rig->device, tokens * hidden * 4),
                       rig->backend->allocate(rig->device, row_bytes * hidden),
                       rig_random_tensor(rig, TYPE_FLOAT32, 6, hidden, 1).data, 1e-5F, NULL};
    int32_t blocks = geometry.max_blocks + 1;
    model.attention = (Attention){
        .qkv = rig->backend->allocate(rig->device, row_bytes * (query_width + kv_width)),
        .cache = rig->backend->allocate(rig->device, (int64_t)blocks * BLOCK_TOKENS * kv_width *
                                                         number_type_size(rig->type)),
        .cache_blocks = blocks,
        .rope_frequencies = rig_random_tensor(rig, TYPE_FLOAT32, 7, geometry.head_size, 0.1F).data,
        .rope_scale = 1,
        .score_scale = 0.1F};
    model.attended = rig->backend->allocate(rig->device, row_bytes * query_width);
    model.gated = rig->backend->allocate(rig->device, row_bytes * geometry.mlp_size);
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
        if (job->model.rig.geometry.draw_count > 0) {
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
        blocks[i] = 1 + i * job->model.rig.geometry.slots + slot;
    }
    return step_add_span(&job->step, position, count, NULL, blocks);
}

static void add_target(Job *job, int32_t row, int32_t slot, int32_t generated) {
    int32_t home = row * GENERATED + generated;
    job->homes[job->submitted % STEPS_IN_FLIGHT][job->step.target_count] = home;
    job->step.targets[job->step.target_count++] =
        (StepTarget){.key = random_key(1, (uint64_t)home),
                     .source = job->step.token_count - 1,
                     .token = job->replayed ? job->replayed[home].summary.token : NO_TOKEN,
                     .slot = slot,
                     .sampling = {row % 3 ? 1 : 0, 0, row == 4 ? 0.5F : 1, 0}};
}

static void add_prompt(Job *job, int32_t row, int32_t slot) {
    const Geometry *geometry = &job->model.rig.geometry;
    for (int32_t done = 0; done < prompt_length(row);) {
        if (job->step.token_count == geometry->max_tokens) {
            flush(job);
        }
        int32_t count =
            MIN(prompt_length(row) - done, geometry->max_tokens - job->step.token_count);
        int32_t *tokens = job->step.tokens + add_span(job, slot, done, count);
        for (int32_t i = 0; i < count; i++, done++) {
            tokens[i] = (int32_t)(random_key((uint64_t)row, (uint64_t)done) %
                                  (uint64_t)geometry->vocab_size);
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
            job->step.tokens[at] =
                job->replayed ? job->replayed[row * GENERATED + generated - 1].summary.token : slot;
            job->step.decode_count += !job->replayed;
            add_target(job, row, slot, generated);
        }
        flush(job);
    }
}

/* The caller frees the results. */
static Result *generate(Side side, Geometry geometry, int32_t rows, Schedule schedule,
                        const Result *replayed) {
    Job job = {.model = model_open(side, geometry, schedule),
               .replayed = replayed,
               .results = NEW_ARRAY(Result, rows * GENERATED)};
    job.step = step_create(&job.model.rig.geometry);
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

static const Geometry narrow = {.hidden_size = 576,
                                .query_heads = 9,
                                .kv_heads = 3,
                                .head_size = 64,
                                .mlp_size = 1536,
                                .vocab_size = 5003};

/* A wrong token from a slot would change a logprob by about its spread, 0.5, and not by 0.02. */
START_TEST(generated_tokens_score_alike_on_the_cpu) {
    enum { ROWS = 11 };
    Result *found = generate(TESTED, narrow, ROWS, (Schedule){16, 512, true}, NULL);
    Result *expected = generate(REFERENCE, narrow, ROWS, (Schedule){16, 512, false}, found);
    for (int i = 0; i < ROWS * GENERATED; i++) {
        expect(fabsf(found[i].summary.logprob - expected[i].summary.logprob) < 0.02F,
               "target %d has logprob %g, not %g", i, found[i].summary.logprob,
               expected[i].summary.logprob);
    }
    free(expected);
    free(found);
}
END_TEST

static void expect_equal_runs(Geometry geometry, int32_t rows, const Schedule *schedules,
                              size_t count) {
    Result *expected = generate(TESTED, geometry, rows, schedules[0], NULL);
    for (size_t i = 1; i < count; i++) {
        /* Small batches take only the first rows, to keep the test short. */
        int32_t some = MIN(rows, 5 * schedules[i].batch_rows);
        Result *found = generate(TESTED, geometry, some, schedules[i], NULL);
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
    Geometry geometry = narrow;
    geometry.draw_count = DRAWS;
    geometry.temperatures = (Temperatures){TEMPERATURES, {0.7, 2}};
    geometry.arithmetic.logit_cap = 2;
    /* The second's last batch is padded, from 5 rows to 8. */
    const Schedule schedules[] = {{21, 4096, false}, {16, 900, true}, {1, 333, true}};
    expect_equal_runs(geometry, 21, schedules, COUNT_OF(schedules));
}
END_TEST

START_TEST(bits_survive_any_schedule_at_the_width_of_llama_3_8b) {
    const Geometry wide = {.hidden_size = 4096,
                           .query_heads = 32,
                           .kv_heads = 8,
                           .head_size = 128,
                           .mlp_size = 14336,
                           .vocab_size = 128256};
    const Schedule schedules[] = {{1024, 8192, true}, {1000, 3000, false}, {600, 1500, true},
                                  {300, 850, true},   {150, 450, false},   {50, 100, true},
                                  {20, 20, false},    {1, 7, true}};
    expect_equal_runs(wide, 1024, schedules, COUNT_OF(schedules));
}
END_TEST

const char *rig_suite(TCase *tests) {
    tcase_add_test(tests, generated_tokens_score_alike_on_the_cpu);
    if (rig_runs_all()) {
        tcase_add_test(tests, bits_survive_any_schedule);
        tcase_add_test(tests, draws_normalizers_and_capped_logits_survive_any_schedule);
    }
    if (rig_runs_all() && rig_has_gpu() && rig_shards() == 1) {
        tcase_add_test(tests, bits_survive_any_schedule_at_the_width_of_llama_3_8b);
    }
    return "steps";
}
