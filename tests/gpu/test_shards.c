/* However shards share out a sum, it has the bits of the plain all-reduce, which test_layers.c
 * compares with the CPU's. These need two shards or more. */
#include <stdio.h>

#include "rig.h"

enum { HIDDEN = 256, INPUTS = 64, MOST_TOKENS = 2051 };

/* No count of shards divides these. The second is cut into halves, and is summed node first. */
static const int32_t token_counts[] = {33, MOST_TOKENS};

typedef struct {
    Rig rig;
    Matrix *table, *down, *square;
    Tensor input, projected;
    ResidualNorm stream;
} Shard;

typedef struct {
    float *residual, *normed, *projected;
} Outcome;

static void run_sublayer(void *context, const DeviceStep *step) {
    const Shard *shard = context;
    const Backend *backend = shard->rig.backend;
    Device *device = shard->rig.device;
    backend->embed_norm(device, step, shard->table, 64, &shard->stream);
    backend->linear_add_norm(device, step, shard->input.data, shard->down, NULL, &shard->stream);
    backend->linear(device, step, shard->stream.normed, shard->square, shard->projected.data);
    ResidualNorm again = shard->stream;
    again.epsilon = 1;
    backend->norm(device, step, &again);
}

/* Past two shards, the first and the third have huge addends that cancel. What they leave of the
 * others' shows the order of the sum. */
static Tensor telling_input(const Rig *rig) {
    bool is_huge = rig_shards() > 2 && (rig_shard() == 0 || rig_shard() == 2);
    float deviation = !is_huge ? 1 : rig_shard() == 0 ? 0x1p20F : -0x1p20F;
    return rig_random_tensor(rig, rig->type, is_huge ? 0 : 10 + (uint64_t)rig_shard(),
                             MOST_TOKENS * INPUTS, deviation);
}

static Shard open_shard(int32_t node_shards) {
    rig_set_node_shards(node_shards);
    Blueprint blueprint = {.hidden_size = HIDDEN, .limits.max_tokens = MOST_TOKENS};
    Shard shard = {.rig = rig_open(TESTED, TYPE_BFLOAT16, blueprint, false)};
    const Rig *rig = &shard.rig;
    float *weights = rig_random(1, HIDDEN * HIDDEN, 0.125F);
    shard.table = rig_random_matrix(rig, USE_EMBEDDING, 2, rig_id_count(rig), HIDDEN);
    shard.down = rig_matrix(rig, USE_ADDEND, HIDDEN, INPUTS, weights);
    shard.square = rig_matrix(rig, USE_LINEAR, HIDDEN, HIDDEN, weights);
    free(weights);
    shard.input = telling_input(rig);
    shard.stream.norm_weight = rig_random_tensor(rig, TYPE_FLOAT32, 3, HIDDEN, 1).data;
    shard.stream.epsilon = 1e-5F;
    return shard;
}

static Outcome run(Shard *shard, int32_t tokens, bool divides) {
    const Rig *rig = &shard->rig;
    int64_t room = round_up(tokens, rig_shards()) * HIDDEN;
    Tensor residual = rig_tensor(rig, TYPE_FLOAT32, room, NULL);
    Tensor normed = rig_tensor(rig, rig->type, room, NULL);
    shard->projected = rig_tensor(rig, rig->type, (int64_t)tokens * HIDDEN, NULL);
    shard->stream.residual = residual.data;
    shard->stream.normed = normed.data;
    shard->stream.may_divide_rows = divides;
    Step step = step_create(&rig->blueprint);
    step_add_span(&step, 0, tokens, NULL, NULL);
    for (int32_t i = 0; i < tokens; i++) {
        step.tokens[i] = i * 37 % rig->blueprint.head.vocab_size;
    }
    rig_run(rig, &step, run_sublayer, shard);
    step_free(&step);
    return (Outcome){rig_read(rig, residual), rig_read(rig, normed),
                     rig_read(rig, shard->projected)};
}

static void outcome_free(Outcome outcome) {
    free(outcome.residual);
    free(outcome.normed);
    free(outcome.projected);
}

/* Returns the rows of the residual that the shard has written. */
static uint64_t compare(const char *way, Outcome found, Outcome plain, int64_t tokens) {
    expect_same_bits(way, found.normed, plain.normed, tokens * HIDDEN);
    expect_same_bits(way, found.projected, plain.projected, tokens * HIDDEN);
    uint64_t written = 0;
    for (int64_t at = 0; at < tokens * HIDDEN; at += HIDDEN) {
        expect(isfinite(plain.projected[at]), "row %ld is not finite", at / HIDDEN);
        if (!isnan(found.residual[at])) {
            expect_same_bits(way, found.residual + at, plain.residual + at, HIDDEN);
            written++;
        }
    }
    outcome_free(found);
    return written;
}

static void compare_divided(const char *way, Shard *shard, Outcome plain, int32_t tokens) {
    uint64_t written = compare(way, run(shard, tokens, true), plain, tokens);
    group_sum_integers(rig_group(), &written, 1);
    bool is_divided = rig_has_gpu() && (rig_shards() > 2 || tokens == MOST_TOKENS);
    expect(written == (uint64_t)tokens * (uint64_t)(is_divided ? 1 : rig_shards()),
           "%s: the shards wrote %lu rows for %d tokens", way, written, tokens);
}

START_TEST(own_rows_and_nodes_change_no_bit) {
    Outcome plain[COUNT_OF(token_counts)];
    Shard shard = open_shard(0);
    for (size_t i = 0; i < COUNT_OF(token_counts); i++) {
        plain[i] = run(&shard, token_counts[i], false);
        compare_divided("own rows", &shard, plain[i], token_counts[i]);
    }
    /* A short step leaves NCCL no multiprocessors, so it may have taken other GEMMs. */
    expect_same_bits("halves", plain[1].projected, plain[0].projected, token_counts[0] * HIDDEN);
    rig_close(&shard.rig);
    if (rig_shards() >= 4) {
        shard = open_shard(rig_shards() / 2);
        (void)compare("node first", run(&shard, MOST_TOKENS, false), plain[1], MOST_TOKENS);
        compare_divided("node first, own rows", &shard, plain[1], MOST_TOKENS);
        rig_close(&shard.rig);
    }
    for (size_t i = 0; i < COUNT_OF(token_counts); i++) {
        outcome_free(plain[i]);
    }
}
END_TEST

const char *rig_suite(TCase *tests) {
    if (rig_shards() > 1) {
        tcase_add_test(tests, own_rows_and_nodes_change_no_bit);
    } else {
        printf("shards: 1 skipped: it needs several shards\n");
    }
    return "shards";
}
