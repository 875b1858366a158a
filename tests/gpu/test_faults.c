/* No shard waits for ever on another. These need a GPU and two shards or more. */
#include <stdio.h>

#include "llmbatch/base/thread.h"
#include "rig.h"

typedef struct {
    Rig rig;
    Matrix *table;
    ResidualNorm stream;
} Shard;

static void embed(void *context, const DeviceStep *step) {
    const Shard *shard = context;
    shard->rig.backend->embed_norm(shard->rig.device, step, shard->table, 1, &shard->stream);
}

/* Runs a step that needs every shard. */
static bool run_step(Shard *shard, Error *error) {
    Step step = step_create(&shard->rig.blueprint);
    step_add_span(&step, 0, 1, NULL, NULL);
    shard->rig.backend->submit(shard->rig.device, &step, embed, shard);
    step_free(&step);
    StepResults results;
    return shard->rig.backend->wait(shard->rig.device, &results, error);
}

static Shard working_shard(void) {
    Shard shard = {.rig = rig_open(TESTED, TYPE_BFLOAT16, (Blueprint){0}, false)};
    const Rig *rig = &shard.rig;
    int64_t hidden = rig->blueprint.hidden_size;
    shard.table = rig_random_matrix(rig, USE_EMBEDDING, 1, rig_id_count(rig), hidden);
    shard.stream =
        (ResidualNorm){rig_tensor(rig, TYPE_FLOAT32, hidden, NULL).data,
                       rig_tensor(rig, rig->type, hidden, NULL).data,
                       rig_random_tensor(rig, TYPE_FLOAT32, 2, hidden, 1).data, .epsilon = 1};
    Error error;
    ck_assert_msg(run_step(&shard, &error), "%s", error.message);
    group_minimum(rig_group(), 0);
    return shard;
}

static void expect_failure(bool succeeded, const Error *error, const char *part) {
    expect(!succeeded && strstr(error->message, part), "'%s' is not in '%s'", part,
           succeeded ? "success" : error->message);
}

START_TEST(a_lost_peer_fails_the_step) {
    Shard shard = working_shard();
    Error error;
    if (rig_shard() != 0) {
        expect_failure(run_step(&shard, &error), &error, "NCCL");
    }
    shard.rig.backend->abort(shard.rig.device);
    group_minimum(rig_group(), 0);
}
END_TEST

static void *abort_soon(void *context) {
    const Rig *rig = context;
    sleep_seconds(0.3);
    rig->backend->abort(rig->device);
    return NULL;
}

START_TEST(abort_ends_the_wait_for_a_silent_peer) {
    Shard shard = working_shard();
    if (rig_shard() == 0) {
        Error error;
        pthread_t watchdog = thread_start("watchdog", abort_soon, &shard.rig);
        expect_failure(run_step(&shard, &error), &error, "aborted");
        thread_join(watchdog);
    }
    group_minimum(rig_group(), 0);
    shard.rig.backend->abort(shard.rig.device);
}
END_TEST

const char *rig_suite(TCase *tests) {
    if (rig_has_gpu() && rig_shards() > 1) {
        tcase_add_test(tests, a_lost_peer_fails_the_step);
        tcase_add_test(tests, abort_ends_the_wait_for_a_silent_peer);
    } else {
        printf("faults: 2 skipped: they need a GPU and several shards\n");
    }
    return "faults";
}
