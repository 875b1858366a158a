#include "../../src/job/after/sorter.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"
#include "unit.h"

typedef struct {
    uint32_t key, index, check;
} Item;

static int compare_keys(const void *a, const void *b) {
    uint32_t first = ((const Item *)a)->key;
    uint32_t second = ((const Item *)b)->key;
    return (first > second) - (first < second);
}

static Item item_at(uint32_t index) {
    return (Item){random_bits(1, index) % 700, index, ~index};
}

/* The budgets give more runs than the buffer has items, several runs, and none. */
START_TEST(every_item_comes_back_once_and_in_order) {
    const uint32_t counts[] = {0, 1, 100, 101, 2000};
    const size_t budgets[] = {1, 7 * sizeof(Item) + 1, 100 * sizeof(Item), MIB};
    uint32_t count = counts[_i % 5];
    Sorter *sorter = sorter_create(sizeof(Item), compare_keys, unit_folder(), budgets[_i / 5]);
    Error error;
    for (uint32_t i = 0; i < count; i++) {
        Item item = item_at(i);
        assert_that(sorter_add(sorter, &item, &error));
    }
    assert_ok(sorter_sort(sorter, &error), error);
    bool *is_seen = NEW_ARRAY(bool, count);
    uint32_t seen = 0;
    uint32_t last_key = 0;
    for (const Item *item; (item = sorter_first(sorter)); seen++) {
        Item expected = item_at(item->index);
        assert_that(memcmp(item, &expected, sizeof expected) == 0);
        assert_that(item->key >= last_key && item->index < count && !is_seen[item->index]);
        is_seen[item->index] = true;
        last_key = item->key;
        assert_that(sorter_drop_first(sorter, &error));
    }
    ck_assert_uint_eq(seen, count);
    free(is_seen);
    sorter_free(sorter);
}
END_TEST

START_TEST(only_what_exceeds_the_budget_needs_the_folder) {
    Sorter *sorter = sorter_create(sizeof(Item), compare_keys, "/nowhere", 10 * sizeof(Item));
    Error error;
    Item item = {0};
    while (sorter_add(sorter, &item, &error)) {
        item.index++;
    }
    ck_assert_uint_eq(item.index, 10);
    assert_contains(error.message, "/nowhere");
    sorter_free(sorter);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, every_item_comes_back_once_and_in_order, 0, 20);
    tcase_add_test(tests, only_what_exceeds_the_budget_needs_the_folder);
    return "sorter";
}
