#include "../../src/model/checkpoint/tensors.h"
#include "../../src/model/sublayers/kinds.h"
#include "unit.h"

enum { HEAD_SIZE = 2, MLP_WIDTH = 29568, VOCAB = 152063 };

static ModelConfig make_model(int32_t query_heads, int32_t kv_heads) {
    ModelConfig config = {.vocab_size = VOCAB, .body_prefix = "", .head_prefix = ""};
    Sublayer attention = sublayer_create(&attention_type);
    attention.shape.attention =
        (AttentionShape){.query_heads = query_heads, .kv_heads = kv_heads, .head_size = HEAD_SIZE};
    Sublayer mlp = sublayer_create(&mlp_type);
    mlp.shape.mlp.width = MLP_WIDTH;
    ARRAY_PUSH(&config.sublayers, sublayer_create(&embedding_type));
    ARRAY_PUSH(&config.sublayers, attention);
    ARRAY_PUSH(&config.sublayers, mlp);
    ARRAY_PUSH(&config.sublayers, sublayer_create(&head_type));
    return config;
}

/* The rows that a shard has of one tensor, in units. */
static Extent rows_of(const ModelConfig *config, size_t sublayer, int weight, size_t part,
                      Shard shard, int64_t unit) {
    Stack stack = stack_describe(config, &config->sublayers.items[sublayer], weight, shard);
    Extent rows = stack.pieces.items[part].rows;
    stack_free(&stack);
    return (Extent){.start = rows.start / unit, .count = rows.count / unit};
}

static void assert_follows(Extent extent, int64_t *end) {
    ck_assert(extent.start == *end && extent.count > 0);
    *end += extent.count;
}

static void check_split(const ModelConfig *config, int32_t group, int32_t count) {
    int64_t heads = 0;
    int64_t mlp = 0;
    int64_t vocab = 0;
    for (Shard shard = {0, count}; shard.index < count; shard.index++) {
        Extent queries = rows_of(config, 1, ATTENTION_QKV, 0, shard, HEAD_SIZE);
        Extent keys = rows_of(config, 1, ATTENTION_QKV, 1, shard, HEAD_SIZE);
        assert_follows(queries, &heads);
        assert_follows(rows_of(config, 2, MLP_GATE_UP, 0, shard, 1), &mlp);
        assert_follows(rows_of(config, 0, VOCAB_MATRIX, 0, shard, 1), &vocab);
        /* A back end pairs heads by their numbers within the shard. */
        ck_assert_int_eq(queries.count % keys.count, 0);
        int64_t own_group = queries.count / keys.count;
        for (int64_t head = 0; head < queries.count; head++) {
            REQUIRE(keys.start + head / own_group == (queries.start + head) / group);
        }
    }
    ck_assert_int_eq(heads, config->sublayers.items[1].shape.attention.query_heads);
    ck_assert(mlp == MLP_WIDTH && vocab == VOCAB);
}

START_TEST(shards_tile_the_model_and_keep_each_head_with_its_keys) {
    for (int32_t group = 1; group <= 7; group++) {
        ModelConfig config = make_model(_i * group, _i);
        Error error;
        for (int32_t count = 1; count <= _i * group; count++) {
            assert_ok(model_can_be_split(&config, count, &error), error);
            check_split(&config, group, count);
        }
        ck_assert(!model_can_be_split(&config, _i * group + 1, &error));
        free(config.sublayers.items);
    }
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, shards_tile_the_model_and_keep_each_head_with_its_keys, 1, 9);
    return "shard";
}
