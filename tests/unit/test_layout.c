#include "llmbatch/cluster/layout.h"
#include "unit.h"

enum { MOST_RANKS = 8 };

/* Each rank is a word: its host's letter, then the GPUs that it sees. */
static const struct {
    const char *ranks, *expected;
} cases[] = {
    {"a0123 b0123", "a, X: rank 0 has GPU 0,1,2,3 (replicas 0-3)\n  b, X: rank 1 has GPU 0,1,2,3"},
    {"a01234 a01234 a01234", "rank 0 has GPU 0,1; rank 1 has GPU 2,3; rank 2 has GPU 4 "},
    /* Ranks dealt to the hosts in turn, as mpirun --map-by node deals them. */
    {"a01 b01 a01 b01", "a, X: rank 0 has GPU 0; rank 2 has GPU 1 (replicas 0-1)\n  b, X: rank 1"},
    {"a3 a5", "rank 0 has GPU 0; rank 1 has GPU 0"},
    {"a01 a10", "rank 0 has GPU 0; rank 1 has GPU 0"},
    {"a012 a0", "rank 0 has GPU 1,2; rank 1 has GPU 0"},
    {"a0 a0", "ranks 0 and 1 on a would share GPU 0"},
    {"a01 b", "rank 1 on b sees no GPU"},
};

static int32_t parse_ranks(const char *text, RankInfo *ranks) {
    RankInfo *rank = ranks;
    for (; *text; text++) {
        if (*text == ' ') {
            rank++;
        } else if (*text >= 'a') {
            rank->host[0] = *text;
        } else {
            rank->devices[rank->device_count] = (DeviceInfo){
                .ordinal = rank->device_count, .uuid = {rank->host[0], *text}, .name = "X"};
            rank->device_count++;
        }
    }
    return (int32_t)(rank - ranks) + 1;
}

START_TEST(each_gpu_goes_to_one_rank_that_sees_it) {
    RankInfo ranks[MOST_RANKS] = {0};
    int32_t count = parse_ranks(cases[_i].ranks, ranks);
    LayoutRules rules = {.on_gpu = true, .workers_per_device = 1};
    Layout layout;
    Error error;
    Buffer text = {0};
    if (layout_create(ranks, count, rules, &layout, &error)) {
        ck_assert_int_eq(layout.device_count, (int32_t)layout.workers.count);
        layout_describe(&layout, (ReplicaSize){1, 1}, &text);
    } else {
        buffer_printf(&text, "%s", error.message);
    }
    assert_contains(text.data, cases[_i].expected);
    buffer_free(&text);
    layout_free(&layout);
}
END_TEST

START_TEST(a_replica_stays_in_a_node_only_if_it_divides_each) {
    RankInfo ranks[MOST_RANKS] = {0};
    int32_t count = parse_ranks("a012345 b01", ranks);
    LayoutRules rules = {.on_gpu = true, .workers_per_device = 1};
    Layout layout;
    Error error;
    assert_ok(layout_create(ranks, count, rules, &layout, &error), error);
    ck_assert(layout_keeps_in_nodes(&layout, 2));
    ck_assert(!layout_keeps_in_nodes(&layout, 4));
    layout_free(&layout);
}
END_TEST

START_TEST(too_little_of_a_nodes_memory_is_warned_of) {
    RankInfo ranks[MOST_RANKS] = {0};
    int32_t count = parse_ranks("a01234567 b01234567", ranks);
    for (int32_t i = 0; i < count; i++) {
        ranks[i].allocated_gpus = 8;
        ranks[i].free_bytes = (i == 0 ? 1000 : 4) * GIB;
    }
    LayoutRules rules = {.on_gpu = true, .workers_per_device = 1};
    Layout layout;
    Error error;
    assert_ok(layout_create(ranks, count, rules, &layout, &error), error);
    Buffer advice = {0};
    layout_advise(&layout, (ReplicaSize){1, 1}, count, &advice);
    assert_contains(advice.data,
                    "4.0 GiB of memory free on b, and may need 16.0 GiB there; add --mem=0");
    buffer_free(&advice);
    layout_free(&layout);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, each_gpu_goes_to_one_rank_that_sees_it, 0, COUNT_OF(cases));
    tcase_add_test(tests, a_replica_stays_in_a_node_only_if_it_divides_each);
    tcase_add_test(tests, too_little_of_a_nodes_memory_is_warned_of);
    return "layout";
}
