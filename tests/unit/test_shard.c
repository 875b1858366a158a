#include "llmbatch/model/shard.h"
#include "unit.h"

static void assert_follows(Range range, int32_t *end) {
    ck_assert(range.start == *end && range.count > 0);
    *end += range.count;
}

static void check_split(const ModelConfig *config, int32_t count) {
    int32_t group = config->query_heads / config->kv_heads;
    int32_t heads = 0;
    int32_t mlp = 0;
    int32_t vocab = 0;
    for (int32_t index = 0; index < count; index++) {
        ModelShard shard = model_shard(config, index, count);
        assert_follows(shard.query_heads, &heads);
        assert_follows(shard.mlp, &mlp);
        assert_follows(shard.vocab, &vocab);
        /* A back end pairs heads by their numbers within the shard. */
        ck_assert_int_eq(shard.query_heads.count % shard.kv_heads.count, 0);
        int32_t own_group = shard.query_heads.count / shard.kv_heads.count;
        for (int32_t head = 0; head < shard.query_heads.count; head++) {
            REQUIRE(shard.kv_heads.start + head / own_group ==
                    (shard.query_heads.start + head) / group);
        }
    }
    ck_assert(heads == config->query_heads && mlp == config->mlp_size &&
              vocab == config->vocab_size);
}

START_TEST(shards_tile_the_model_and_keep_each_head_with_its_keys) {
    for (int32_t group = 1; group <= 7; group++) {
        ModelConfig config = {
            .kv_heads = _i, .query_heads = _i * group, .mlp_size = 29568, .vocab_size = 152063};
        Error error;
        for (int32_t count = 1; count <= config.query_heads; count++) {
            assert_ok(model_can_be_split(&config, count, &error), error);
            check_split(&config, count);
        }
        ck_assert(!model_can_be_split(&config, config.query_heads + 1, &error));
    }
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, shards_tile_the_model_and_keep_each_head_with_its_keys, 1, 9);
    return "shard";
}
