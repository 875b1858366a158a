/* A GPU's working memory holds what each of a model's shapes takes, and little more. */
#include "../../cuda/plan/workspace.h"
#include "llmbatch/base/memory.h"
#include "unit.h"

static const SublayerShape shapes[] = {
    {SUBLAYER_ATTENTION, .attention = {64, 8, 256}},
    {SUBLAYER_MLP, .mlp = {16384}, .fp8_columns = 8192},
    {SUBLAYER_MOE, .moe = {{512}, 300, 8}, .fp8_columns = 512},
    {SUBLAYER_MOE, .moe = {{4096}, 4, 2}},
};

static Blueprint blueprint_of(const SublayerShape *first, int32_t count) {
    Blueprint blueprint = {.shards = 1,
                           .hidden_size = 256,
                           .shape_count = count,
                           .head = {1000, 1000, 0},
                           .report = {.top_count = 8},
                           .limits = {64, 16, 256, 16, 2000, 16, 1}};
    memcpy(blueprint.shapes, first, (size_t)count * sizeof *first);
    return blueprint;
}

static Workspace count_workspace(const SublayerShape *first, int32_t count) {
    Blueprint blueprint = blueprint_of(first, count);
    return take_workspace(&(Arena){0}, &blueprint);
}

START_TEST(scratch_is_the_greatest_that_any_shape_takes) {
    int64_t scratch = 0;
    int64_t fp8_input = 0;
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        Workspace alone = count_workspace(&shapes[i], 1);
        scratch = MAX(scratch, alone.scratch.capacity);
        fp8_input = MAX(fp8_input, alone.fp8_input.capacity);
    }
    Workspace all = count_workspace(shapes, COUNT_OF(shapes));
    ck_assert_int_eq(all.scratch.capacity, scratch);
    ck_assert_int_eq(all.fp8_input.capacity, fp8_input);
    ck_assert_int_eq(fp8_input, 64 * (8192 + sizeof(float)));
}
END_TEST

/* Host memory stands in for the GPU's. */
START_TEST(a_shape_outside_the_blueprint_cannot_overrun_the_scratch) {
    Blueprint blueprint = blueprint_of(&shapes[1], 1);
    int64_t bytes = cuda_working_bytes(&blueprint);
    Arena arena = {NEW_ARRAY(char, bytes), bytes, 0};
    Arena scratch = take_workspace(&arena, &blueprint).scratch;
    (void)take_gate_and_up(&scratch, &blueprint, &(MlpShape){16384 + MLP_ALIGNMENT, GATE_SILU});
    free(arena.memory);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, scratch_is_the_greatest_that_any_shape_takes);
    tcase_add_exit_test(tests, a_shape_outside_the_blueprint_cannot_overrun_the_scratch,
                        EXIT_FAILED);
    return "cuda_workspace";
}
