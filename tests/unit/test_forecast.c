/* The forecast of a job's length, against the real scheduler and a made-up GPU. Its steps take the
 * longer of their arithmetic and of reading Llama-3-8B's weights, and then read the rows' caches.
 */
#include "../../src/job/flow/forecast.h"
#include "unit.h"

enum { ROWS = 1000, SLOTS = 256, PROMPT = 200, STEP_TOKENS = 8192, CACHE_BLOCKS = 1 << 16 };

static const char llama_3_8b[] =
    "{\"model_type\": \"llama\", \"hidden_size\": 4096, \"intermediate_size\": 14336,"
    "\"num_hidden_layers\": 32, \"num_attention_heads\": 32, \"num_key_value_heads\": 8,"
    "\"vocab_size\": 128256, \"max_position_embeddings\": 8192}";
static const double token_seconds = 16e9 / 640e12;
static const double weight_seconds = 16e9 / 2900e9;
static const double cached_token_seconds = 131072 / 2900e9;
static const double first_line_seconds = 5;

/* An answer has `least` tokens, and more by an exponential law with the mean `more`. Each batch has
 * the law's quantiles in shuffled order: with true draws, one lucky row can decide a job's length.
 */
enum { SHUFFLING_STRIDE = 159 };
static const struct {
    int32_t max_tokens, least, more;
} answers[] = {{2048, 2048, 0}, {8000, 0, 500}, {1024, 100, 800}, {2048, 200, 300}};

typedef struct {
    Row rows[ROWS];
    size_t lengths[ROWS];
    int32_t supplied;
    Forecast *forecast;
    Scheduler *scheduler;
    double seconds;
} Job;

static Sequence *supply(void *context) {
    Job *job = context;
    if (job->supplied == ROWS) {
        return NULL;
    }
    forecast_begin_row(job->forecast, &job->rows[job->supplied]);
    return &job->rows[job->supplied++].sequence;
}

static void run_step(Job *job, const ScheduledStep *scheduled) {
    const Step *step = &scheduled->step;
    job->seconds += fmax(step->token_count * token_seconds, weight_seconds);
    for (int32_t i = 0; i < step->decode_count; i++) {
        job->seconds += step->spans[i].first_position * cached_token_seconds;
    }
    forecast_count_step(job->forecast, scheduled);
    for (int32_t i = 0; i < step->target_count; i++) {
        Row *row = (Row *)scheduled->owners[i].sequence;
        scheduler_note_drawn(job->scheduler, &row->sequence, 0);
        bool is_cut = ++row->generated.count == (size_t)row->sequence.max_new_tokens;
        if (is_cut || row->generated.count == job->lengths[row - job->rows]) {
            row->sequence.state = is_cut ? SEQUENCE_COMPLETE : SEQUENCE_STOPPED;
            scheduler_remove(job->scheduler, &row->sequence);
            forecast_end_row(job->forecast, row);
        }
    }
}

static SchedulerOptions scheduler_options(bool refill) {
    return (SchedulerOptions){.limits = {.max_tokens = STEP_TOKENS,
                                         .max_spans = SLOTS,
                                         .max_blocks = CACHE_BLOCKS,
                                         .max_targets = STEP_TOKENS,
                                         .max_length = 2 * STEP_TOKENS,
                                         .slots = SLOTS,
                                         .block_tables = 1},
                              .state = {.tables = {{.kind = STATE_PAGED}}, .table_count = 1},
                              .cache_blocks = CACHE_BLOCKS,
                              .refill = refill};
}

static ModelConfig *load_config(void) {
    free(unit_write_file("config.json", text_of(llama_3_8b)));
    Error error;
    ModelConfig *config = model_config_load(unit_folder(), &error);
    assert_ok(config != NULL, error);
    return config;
}

START_TEST(the_length_foreseen_is_near_the_truth_from_the_first_line_on) {
    static const int32_t tokens[PROMPT];
    static const bool is_target[PROMPT];
    int law = _i / 2;
    int32_t max_tokens = answers[law].max_tokens;
    Ticket ticket = {.work = 1, .row_count = 1};
    Job *job = NEW(Job);
    for (uint32_t i = 0; i < ROWS; i++) {
        job->rows[i] = (Row){.sequence = {.tokens = tokens,
                                          .is_target = is_target,
                                          .token_count = PROMPT,
                                          .max_new_tokens = max_tokens,
                                          .can_stop = true},
                             .ticket = &ticket,
                             .target_count = max_tokens};
        double more = -answers[law].more * log((i * SHUFFLING_STRIDE % SLOTS + 0.5) / SLOTS);
        job->lengths[i] = (size_t)(answers[law].least + 1 + more);
    }
    ModelConfig *config = load_config();
    SchedulerOptions options = scheduler_options(_i % 2);
    job->forecast = forecast_create(config, true, &options);
    job->scheduler = scheduler_create(&options, supply, job);
    ScheduledStep scheduled;
    scheduled_step_init(&scheduled, &options);

    double shortest = INFINITY;
    double longest = 0;
    double next_line = first_line_seconds;
    for (scheduler_next(job->scheduler, &scheduled); scheduled.step.token_count > 0;
         scheduler_next(job->scheduler, &scheduled)) {
        run_step(job, &scheduled);
        if (job->seconds > next_line) {
            Standing standing = forecast_standing(job->forecast, job->supplied == ROWS);
            double done = standing.done / (ROWS + standing.ending);
            shortest = fmin(shortest, job->seconds / done);
            longest = fmax(longest, job->seconds / done);
            next_line++;
        }
    }
    ck_assert_double_gt(shortest, job->seconds / 1.5);
    ck_assert_double_lt(longest, job->seconds * 1.5);
    assert_near(forecast_standing(job->forecast, true).done, ROWS, 1e-6);

    scheduled_step_free(&scheduled);
    scheduler_free(job->scheduler);
    forecast_free(job->forecast);
    model_config_free(config);
    free(job);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, the_length_foreseen_is_near_the_truth_from_the_first_line_on, 0,
                        2 * (int)COUNT_OF(answers));
    return "forecast";
}
