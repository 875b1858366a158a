#include "trial.h"

#include <math.h>

#include "llmbatch/base/hash.h"
#include "llmbatch/base/random.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/supervisor.h"

/* Enough for the stages' filling and draining to be a small share of the time. */
enum { STEPS_A_STAGE = 8, PROMPT_TOKENS = 32, ANSWER_TOKENS = 64, GENERATING_ROWS_A_STAGE = 256 };
/* The first few rows of a task are compared. The others only make the step as large as a job's,
 * since some faults show in long messages alone. */
enum { COMPARED_ROWS = 4, COMPARED_ANSWER_TOKENS = 8 };

typedef struct {
    const Teacher *teacher;
    const Options *options;
    const MemoryPlan *plan;
    TrialOutcome here[MAX_WORKERS_PER_RANK];
} Trial;

/* A client of the engine. */
typedef struct {
    Sequence *sequences;
    int64_t count, supplied;
    uint64_t hashes[COMPARED_ROWS];
    float *logprobs; /* or NULL */
} Rows;

RowGroup trial_rows(TrialTask task, const MemoryPlan *plan) {
    const StepLimits *limits = &plan->blueprint.limits;
    if (task == TRIAL_SCORING) {
        int64_t tokens = (int64_t)STEPS_A_STAGE * plan->size.stages * limits->max_tokens;
        return (RowGroup){.rows = (double)MAX(tokens / (limits->max_length - 1), COMPARED_ROWS),
                          .given = limits->max_length,
                          .scored = limits->max_length - 1};
    }
    int32_t rows = MIN(limits->slots, GENERATING_ROWS_A_STAGE * plan->size.stages);
    int32_t given = MIN(PROMPT_TOKENS, limits->max_length / 2);
    return (RowGroup){.rows = MAX(rows, COMPARED_ROWS),
                      .given = given,
                      .generated = MIN(ANSWER_TOKENS, limits->max_length - given)};
}

static Sequence *supply(void *context) {
    Rows *rows = context;
    return rows->supplied < rows->count ? &rows->sequences[rows->supplied++] : NULL;
}

static bool take_target(void *context, Sequence *sequence, const Target *target) {
    Rows *rows = context;
    int64_t row = sequence - rows->sequences;
    if (row < COMPARED_ROWS) {
        const TargetSummary *summary = &target->summary;
        Text bytes = {(const char *)summary, offsetof(TargetSummary, tail_logprob)};
        rows->hashes[row] = hash_more(rows->hashes[row], bytes);
        if (rows->logprobs) {
            int64_t place = (int64_t)(target->position - 1) * COMPARED_ROWS + row;
            rows->logprobs[place % TRIAL_LOGPROBS] = summary->logprob;
        }
    }
    return false;
}

static void release(void *context, Sequence *sequence) {
    Rows *rows = context;
    if (sequence->state != SEQUENCE_COMPLETE && rows->logprobs) {
        rows->logprobs[0] = NAN;
        rows->logprobs = NULL;
    }
}

static void count_step(void *context, const ScheduledStep *step) {
    (void)context, (void)step;
}

/* Unless `compared` is NULL, it gets the first rows' values. */
static bool lead_rows(Replica *replica, RowGroup group, int32_t vocab_size, TrialOutcome *compared,
                      double *seconds, Error *error) {
    const int64_t length = (int64_t)group.given;
    Rows rows = {.count = (int64_t)group.rows,
                 .logprobs = compared && group.scored > 0 ? compared->logprobs : NULL};
    rows.sequences = NEW_ARRAY(Sequence, rows.count);
    int32_t *tokens = NEW_ARRAY(int32_t, rows.count * length);
    bool is_target[TRIAL_LONGEST_ROW] = {false};
    for (int64_t i = 0; i < rows.count * length; i++) {
        tokens[i] = (int32_t)(random_key(compared != NULL, (uint64_t)i) % (uint64_t)vocab_size);
        is_target[i % length] = group.scored > 0 && i % length > 0;
    }
    for (int64_t row = 0; row < rows.count; row++) {
        rows.sequences[row] = (Sequence){.tokens = tokens + row * length,
                                         .is_target = is_target,
                                         .token_count = (int32_t)length,
                                         .max_new_tokens = (int32_t)group.generated,
                                         .sampling = {.temperature = 1, .top_p = 1},
                                         .key = (uint64_t)row};
    }
    EngineClient client = {&rows, supply, take_target, release, count_step};
    double start = clock_seconds();
    bool ok = replica_lead(replica, &client, error);
    *seconds = clock_seconds() - start;
    if (compared) {
        int32_t kept = MIN((int32_t)group.scored * COMPARED_ROWS, TRIAL_LOGPROBS);
        compared->logprob_count = MAX(compared->logprob_count, kept);
        Text hashes = {(const char *)rows.hashes, sizeof rows.hashes};
        compared->hash = hash_more(compared->hash, hashes);
    }
    free(tokens);
    free(rows.sequences);
    return ok;
}

/* The compared rows come first, and warm the devices up. */
static bool run_task(const Trial *trial, Replica *replica, TrialTask task, TrialOutcome *outcome,
                     Error *error) {
    const RowGroup timed = trial_rows(task, trial->plan);
    RowGroup compared = timed;
    compared.generated = fmin(timed.generated, COMPARED_ANSWER_TOKENS);
    if (task == TRIAL_SCORING) {
        compared.rows = fmax(floor(timed.rows / STEPS_A_STAGE), COMPARED_ROWS);
    }
    const int32_t vocab_size = trial->teacher->vocab_size;
    bool ok = true;
    for (int pass = 0; ok && pass < 2; pass++) {
        ok = replica_is_leader(replica)
                 ? lead_rows(replica, pass == 0 ? compared : timed, vocab_size,
                             pass == 0 ? outcome : NULL, &outcome->seconds[task], error)
                 : replica_follow(replica, error);
    }
    return ok;
}

static void run_worker(void *context, Worker *worker) {
    Trial *trial = context;
    TrialOutcome *outcome = &trial->here[worker->place->address.worker];
    Replica *replica = site_open_replica(worker, trial->teacher, trial->options);
    Error error;
    double start = clock_seconds();
    bool ok = replica_load(replica, &error);
    outcome->load_seconds = clock_seconds() - start;
    for (TrialTask task = 0; ok && task < TRIAL_TASKS; task++) {
        ok = run_task(trial, replica, task, outcome, &error);
    }
    if (!ok) {
        supervisor_fail(EXIT_FAILED, worker->name, &error);
    }
    replica_free(replica);
    worker_close(worker);
}

TrialOutcome *trial_run(const Site *site, const Teacher *teacher, const Options *options,
                        const MemoryPlan *plan) {
    const Layout *layout = &site->layout;
    Trial *trial = NEW(Trial);
    trial->teacher = teacher;
    trial->options = options;
    trial->plan = plan;
    CrewOptions crew = site_crew_options(site, options, plan->size,
                                         layout->rules.on_gpu ? teacher->gpu_type : TYPE_FLOAT32);
    crew_run(&crew, run_worker, trial);
    TrialOutcome *all = world_all_gather(trial->here, sizeof trial->here);
    const size_t workers = (size_t)replica_workers(plan->size);
    TrialOutcome *outcomes = NEW_ARRAY(TrialOutcome, layout->workers.count / workers);
    for (size_t i = 0; i < layout->workers.count; i += workers) {
        WorkerAddress leader = layout->workers.items[i].address;
        outcomes[i / workers] = all[leader.rank * MAX_WORKERS_PER_RANK + leader.worker];
    }
    free(all);
    free(trial);
    return outcomes;
}
