#include "router.h"

#include <errno.h>
#include <math.h>

#include "llmbatch/base/thread.h"

/* A replica, as the router sees it. */
typedef struct {
    Queue *given;
    ReplicaLimits limits;
    int32_t row_count;
    int64_t load;          /* the tokens that its rows are expected to feed */
    TokenList last_prefix; /* of the latest row: what its cache is surest to have */
} Lane;

struct Router {
    pthread_mutex_t lock;
    Lane *lanes;
    int32_t lane_count;
    int64_t max_queued_tokens;
    bool shares_prefixes;
    Request *first, **last_link; /* those with rows to deal */
    Queue *scored;
    pthread_t collector;
    RouterCounts counts;
};

/* Only tokens before the one that predicts the first target can come from the cache. */
static size_t shareable_tokens(const Router *router, const Row *row) {
    Sequence given = {.is_target = row->is_target, .token_count = row->shape.token_count};
    return router->shares_prefixes ? (size_t)sequence_first_target(&given) - 1 : 0;
}

static size_t common_start(const int32_t *tokens, const int32_t *others, size_t most) {
    size_t common = 0;
    while (common < most && tokens[common] == others[common]) {
        common++;
    }
    return common;
}

static int32_t expected_load(const Lane *lane, const Row *row, size_t shareable) {
    size_t most = MIN(shareable, lane->last_prefix.count);
    size_t common = common_start(row->tokens, lane->last_prefix.items, most);
    return row->shape.token_count - (int32_t)(common / BLOCK_TOKENS * BLOCK_TOKENS);
}

/* A row longer than all of its steps still needs another behind it. */
static bool has_room(const Lane *lane) {
    return lane->row_count < 2 || lane->load < lane->limits.busy_tokens;
}

/* To the replica that would be done with it first. False if none has room. */
static bool deal_row(Router *router, Row *row) {
    size_t shareable = shareable_tokens(router, row);
    Lane *best = NULL;
    for (Lane *lane = router->lanes; lane < router->lanes + router->lane_count; lane++) {
        if (has_room(lane)) {
            int32_t load = expected_load(lane, row, shareable);
            if (!best || lane->load + load < best->load + row->load) {
                best = lane;
                row->load = load;
            }
        }
    }
    if (!best) {
        return false;
    }
    row->replica = (int32_t)(best - router->lanes);
    best->row_count++;
    best->load += row->load;
    ARRAY_RESERVE(&best->last_prefix, shareable);
    memcpy(best->last_prefix.items, row->tokens, shareable * sizeof *row->tokens);
    best->last_prefix.count = shareable;
    queue_push(best->given, row, 0);
    return true;
}

static void end_row(Request *request) {
    if (++request->ended_count == request->dealt_count) {
        condition_wake_all(&request->ended);
    }
}

static void unlink_request(Router *router, Request *request) {
    Request **link = &router->first;
    while (*link != request) {
        link = &(*link)->next;
    }
    *link = request->next;
    if (!request->next) {
        router->last_link = link;
    }
}

static void deal_rows(Router *router) {
    while (router->first) {
        Request *request = router->first;
        Row *row = &request->rows.items[request->dealt_count];
        bool has_targets = row->shape.target_count > 0;
        row->request = request;
        if (has_targets && !deal_row(router, row)) {
            return;
        }
        if (++request->dealt_count == request->rows.count) {
            unlink_request(router, request);
        }
        if (!has_targets) {
            row->sequence.state = SEQUENCE_COMPLETE;
            end_row(request);
        }
    }
}

static void count_row(RouterCounts *counts, const Row *row) {
    counts->rows++;
    counts->targets += row->shape.target_count;
    counts->work.steps += row->work.steps;
    counts->work.fed_tokens += row->work.fed_tokens;
    counts->work.shared_tokens += row->work.shared_tokens;
}

/* A thread of its own, so that no leader waits for the lock. */
static void *collect_rows(void *argument) {
    Router *router = argument;
    for (Row *row; (row = queue_pop(router->scored));) {
        mutex_lock(&router->lock);
        Lane *lane = &router->lanes[row->replica];
        lane->row_count--;
        lane->load -= row->load;
        count_row(&router->counts, row);
        end_row(row->request);
        deal_rows(router);
        mutex_unlock(&router->lock);
    }
    return NULL;
}

Router *router_create(int32_t replica_count, int64_t max_queued_tokens, bool shares_prefixes) {
    Router *router = NEW(Router);
    *router = (Router){.lock = PTHREAD_MUTEX_INITIALIZER,
                       .lanes = NEW_ARRAY(Lane, replica_count),
                       .lane_count = replica_count,
                       .max_queued_tokens = max_queued_tokens,
                       .shares_prefixes = shares_prefixes,
                       .last_link = &router->first,
                       .scored = queue_create(0)};
    for (int32_t i = 0; i < replica_count; i++) {
        router->lanes[i].given = queue_create(0);
    }
    router->collector = thread_start("router", collect_rows, router);
    return router;
}

void router_free(Router *router) {
    if (!router) {
        return;
    }
    queue_close(router->scored);
    thread_join(router->collector);
    queue_free(router->scored);
    for (int32_t i = 0; i < router->lane_count; i++) {
        queue_free(router->lanes[i].given);
        free(router->lanes[i].last_prefix.items);
    }
    free(router->lanes);
    free(router);
}

RowQueues router_queues(const Router *router, int32_t replica) {
    return (RowQueues){.given = router->lanes[replica].given, .scored = router->scored};
}

void router_enlist(Router *router, int32_t replica, ReplicaLimits limits) {
    mutex_lock(&router->lock);
    router->lanes[replica].limits = limits;
    mutex_unlock(&router->lock);
}

int32_t router_longest_row(Router *router) {
    int32_t longest = INT32_MAX;
    mutex_lock(&router->lock);
    for (int32_t i = 0; i < router->lane_count; i++) {
        longest = MIN(longest, router->lanes[i].limits.longest_row);
    }
    mutex_unlock(&router->lock);
    return longest;
}

static void init_with_monotonic_clock(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    REQUIRE(pthread_condattr_init(&attributes) == 0);
    REQUIRE(pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC) == 0);
    REQUIRE(pthread_cond_init(condition, &attributes) == 0);
    REQUIRE(pthread_condattr_destroy(&attributes) == 0);
}

/* A recurrent model keeps its state only where it is told that rows part. */
static void note_common_tokens(Request *request) {
    for (size_t i = 0; i + 1 < request->rows.count; i++) {
        Row *row = &request->rows.items[i];
        size_t most = (size_t)MIN(row[0].shape.token_count, row[1].shape.token_count);
        row->common_tokens = (int32_t)common_start(row[0].tokens, row[1].tokens, most);
    }
}

bool router_submit(Router *router, Request *request) {
    REQUIRE(request->rows.count > 0);
    note_common_tokens(request);
    mutex_lock(&router->lock);
    bool fits = router->counts.queued_tokens + request->token_count <= router->max_queued_tokens;
    if (fits) {
        init_with_monotonic_clock(&request->ended);
        router->counts.queued_tokens += request->token_count;
        *router->last_link = request;
        router->last_link = &request->next;
        deal_rows(router);
    }
    mutex_unlock(&router->lock);
    return fits;
}

bool router_await(Router *router, Request *request, double seconds) {
    double whole = 0;
    double fraction = modf(clock_seconds() + seconds, &whole);
    struct timespec deadline = {(time_t)whole, (long)(fraction * 1e9)};
    int result = 0;
    mutex_lock(&router->lock);
    while (request->ended_count < request->rows.count && result == 0) {
        result = pthread_cond_timedwait(&request->ended, &router->lock, &deadline);
    }
    bool has_ended = request->ended_count == request->rows.count;
    mutex_unlock(&router->lock);
    REQUIRE(result == 0 || result == ETIMEDOUT);
    return has_ended;
}

void router_dismiss(Router *router, Request *request) {
    mutex_lock(&router->lock);
    router->counts.requests++;
    router->counts.withdrawn_requests += request->ended_count < request->rows.count;
    if (request->dealt_count < request->rows.count) {
        unlink_request(router, request);
    }
    while (request->ended_count < request->dealt_count) {
        condition_wait(&request->ended, &router->lock);
    }
    router->counts.queued_tokens -= request->token_count;
    mutex_unlock(&router->lock);
    REQUIRE(pthread_cond_destroy(&request->ended) == 0);
}

void router_close(Router *router) {
    for (int32_t i = 0; i < router->lane_count; i++) {
        queue_close(router->lanes[i].given);
    }
}

RouterCounts router_counts(Router *router) {
    mutex_lock(&router->lock);
    RouterCounts counts = router->counts;
    mutex_unlock(&router->lock);
    return counts;
}
