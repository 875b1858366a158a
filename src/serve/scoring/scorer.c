#include "scorer.h"

#include "row.h"

typedef struct {
    RowQueues queues;
    const Report *report;
    int32_t held_rows;
    ReplicaWork work;
} Scorer;

ReplicaLimits scorer_limits(const Replica *replica) {
    const SchedulerOptions *options = replica_scheduling(replica);
    /* Those in flight, and one more that can be full as soon as the engine asks for it. */
    int64_t steps = scheduler_greatest_depth(options) + 1;
    return (ReplicaLimits){
        .longest_row = (int32_t)MIN(options->limits.max_length, replica_longest_row(replica)),
        .busy_tokens = steps * options->limits.max_tokens};
}

/* The engine takes the same number for every target. */
static const int32_t *widen_query_ids(Row *row, int32_t width) {
    int32_t asked = row->shape.query_count;
    if (asked > 0 && asked < width) {
        TokenList wide = {0};
        ARRAY_RESERVE(&wide, (size_t)row->shape.target_count * (size_t)width);
        for (int64_t target = 0; target < row->shape.target_count; target++) {
            for (int32_t i = 0; i < width; i++) {
                ARRAY_PUSH(&wide, i < asked ? row->query_ids.items[target * asked + i] : NO_TOKEN);
            }
        }
        free(row->query_ids.items);
        row->query_ids = wide;
    }
    return asked > 0 ? row->query_ids.items : NULL;
}

/* A running row never waits for others to come. An idle engine waits here and not outside, since
 * it forgets its prefixes when it returns. */
static Sequence *supply(void *context) {
    Scorer *scorer = context;
    Row *row = (scorer->held_rows > 0 ? queue_try_pop : queue_pop)(scorer->queues.given);
    if (!row) {
        return NULL;
    }
    scorer->held_rows++;
    row->scores = allocate(row_score_bytes(row), 1);
    row->sequence = (Sequence){.tokens = row->tokens,
                               .is_target = row->is_target,
                               .token_count = row->shape.token_count,
                               .common_tokens = row->common_tokens,
                               .query_ids = widen_query_ids(row, scorer->report->query_count)};
    return &row->sequence;
}

static int32_t rank_of_token(const Target *target, int32_t top_count) {
    int32_t better = 0;
    while (better < top_count && target->top_ids[better] != target->summary.token) {
        better++;
    }
    return better + 1;
}

static bool take_target(void *context, Sequence *sequence, const Target *target) {
    const Scorer *scorer = context;
    Row *row = (Row *)sequence;
    int32_t rank = rank_of_token(target, scorer->report->top_count);
    const void *sources[SCORE_COLUMN_COUNT] = {
        [SCORE_LOGPROB] = &target->summary.logprob,
        [SCORE_ENTROPY] = &target->summary.entropy,
        [SCORE_TAIL_LOGPROB] = &target->summary.tail_logprob,
        [SCORE_RANK] = &rank,
        [SCORE_LOG_NORMALIZER] = target->log_normalizers,
        [SCORE_TOP_IDS] = target->top_ids,
        [SCORE_TOP_LOGPROBS] = target->logprobs,
        [SCORE_QUERY_LOGPROBS] = target->query_logprobs,
    };
    for (ScoreColumn column = 0; column < SCORE_COLUMN_COUNT; column++) {
        size_t bytes = (size_t)score_width(row->shape, column) * SCORE_BYTES;
        if (bytes > 0) {
            memcpy(row_scores(row, column, row->scored_count), sources[column], bytes);
        }
    }
    row->scored_count++;
    return false;
}

static void release(void *context, Sequence *sequence) {
    Scorer *scorer = context;
    Row *row = (Row *)sequence;
    row->work = scorer->work;
    scorer->work = (ReplicaWork){0};
    scorer->held_rows--;
    queue_push(scorer->queues.scored, row, 0);
}

static void count_step(void *context, const ScheduledStep *scheduled) {
    ReplicaWork *work = &((Scorer *)context)->work;
    work->steps++;
    work->fed_tokens += scheduled->step.token_count;
    work->shared_tokens += scheduled->shared_tokens;
}

bool scorer_run(Replica *replica, RowQueues queues, Error *error) {
    Scorer scorer = {.queues = queues, .report = &replica_plan(replica)->blueprint.report};
    EngineClient client = {.context = &scorer,
                           .supply = supply,
                           .take_target = take_target,
                           .release = release,
                           .count_step = count_step};
    if (!replica_lead(replica, &client, error)) {
        return false;
    }
    REQUIRE(scorer.held_rows == 0);
    return true;
}
