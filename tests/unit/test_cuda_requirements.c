/* The CUDA back end's refusals, which need no GPU to be tested. */
#include "../../cuda/plan/requirements.h"
#include "unit.h"

static Error error;

START_TEST(an_old_driver_is_named_with_both_versions) {
    ck_assert(!cuda_driver_suffices(12020, 13000, &error));
    assert_contains(error.message, "supports CUDA 12.2");
    assert_contains(error.message, "built with CUDA 13.0");
    assert_contains(error.message, "a CUDA 12 toolkit");
    ck_assert(cuda_driver_suffices(12000, 12080, &error));
    ck_assert(cuda_driver_suffices(13000, 11080, &error));
}
END_TEST

START_TEST(a_card_without_code_is_named) {
    ck_assert(!cuda_card_suffices("Tesla T4", 75, 80, &error));
    assert_contains(error.message, "Tesla T4 has compute capability 7.5");
    ck_assert(!cuda_card_suffices("NVIDIA A10", 86, 90, &error));
    assert_contains(error.message, "CUDA_ARCHS=86");
    ck_assert(cuda_card_suffices("NVIDIA A100", 80, 80, &error));
    ck_assert(cuda_card_suffices("NVIDIA B200", 100, 80, &error));
}
END_TEST

START_TEST(a_busy_device_is_named) {
    cuda_explain_no_context(3, COMPUTE_EXCLUSIVE, "unavailable", &error);
    assert_contains(error.message, "GPU 3 is busy: it is in exclusive-process mode");
    cuda_explain_no_context(0, COMPUTE_PROHIBITED, "unavailable", &error);
    assert_contains(error.message, "GPU 0 is in prohibited mode");
    cuda_explain_no_context(1, COMPUTE_SHARED, "out of memory", &error);
    assert_contains(error.message, "cannot open GPU 1: out of memory");
}
END_TEST

START_TEST(graphs_need_a_driver_and_an_nccl_that_take_them) {
    assert_contains(cuda_graph_obstacle(11020, 22807), "driver");
    assert_contains(cuda_graph_obstacle(12000, 2804), "NCCL is older");
    ck_assert_ptr_null(cuda_graph_obstacle(11030, 20906));
}
END_TEST

START_TEST(ptx_needs_the_minor_version_too) {
    ck_assert(cuda_driver_compiles(12090, 12090, &error));
    ck_assert(!cuda_driver_compiles(12080, 12090, &error));
    assert_contains(error.message, "12.8");
    assert_contains(error.message, "12.9");
}
END_TEST

/* The shape in question comes after one that any build takes. */
static Blueprint blueprint_of(int32_t hidden_size, int32_t head_size, int32_t rotary_size) {
    return (Blueprint){
        .hidden_size = hidden_size,
        .shapes = {{SUBLAYER_ATTENTION, .attention = {1, 1, 64, 64}},
                   {SUBLAYER_MLP, .mlp = {96}},
                   {SUBLAYER_ATTENTION, .attention = {1, 1, head_size, rotary_size}}},
        .shape_count = 3};
}

static bool supports(int32_t hidden_size, int32_t head_size, int32_t rotary_size) {
    Blueprint blueprint = blueprint_of(hidden_size, head_size, rotary_size);
    return cuda_supports(&blueprint, &error);
}

START_TEST(sizes_without_kernels_are_refused) {
    ck_assert(supports(576, 64, 64) && supports(576, 128, 96) && supports(576, 256, 0));
    ck_assert(!supports(576, 96, 96));
    assert_contains(error.message, "heads of 96");
    ck_assert(supports(576, 512, 512) && !supports(576, 1024, 1024));
    ck_assert(!supports(576, 128, 40));
    assert_contains(error.message, "RoPE on 40 values of a head (it takes multiples of 16)");
    ck_assert(!supports(100, 128, 128));
    assert_contains(error.message, "size of 100");
}
END_TEST

START_TEST(fp8_needs_a_hidden_size_in_sixteens) {
    Blueprint blueprint = blueprint_of(72, 256, 256);
    ck_assert(cuda_supports(&blueprint, &error));
    blueprint.shapes[1].fp8_columns = 96;
    ck_assert(!cuda_supports(&blueprint, &error));
    assert_contains(error.message, "multiples of 16); the CPU runs this job, with --device cpu");
    blueprint.hidden_size = 80;
    ck_assert(cuda_supports(&blueprint, &error));
}
END_TEST

START_TEST(gated_delta_net_needs_the_published_heads) {
    Blueprint blueprint = blueprint_of(576, 256, 64);
    blueprint.shapes[1] = (SublayerShape){SUBLAYER_DELTA_NET, .delta_net = {16, 48, 128, 128, 4}};
    ck_assert(cuda_supports(&blueprint, &error));
    blueprint.shapes[1].delta_net.key_size = 96;
    ck_assert(!cuda_supports(&blueprint, &error));
    assert_contains(error.message, "heads of 96 x 128 and 4 taps (it takes 128 x 128 and 4)");
}
END_TEST

START_TEST(latent_attention_needs_the_published_heads) {
    Blueprint blueprint = blueprint_of(576, 256, 64);
    LatentShape *shape = &blueprint.shapes[1].latent;
    blueprint.shapes[1].kind = SUBLAYER_LATENT_ATTENTION;
    *shape = (LatentShape){20, 192, 64, 256, 512, .query_rank = 768};
    ck_assert(cuda_supports(&blueprint, &error));
    shape->query_rank = 100;
    ck_assert(!cuda_supports(&blueprint, &error));
    assert_contains(error.message, "q_lora_rank of 100");
    shape->value_size = 128;
    ck_assert(!cuda_supports(&blueprint, &error));
    assert_contains(error.message, "a latent of 512, keys of 192 + 64 and values of 128");
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, latent_attention_needs_the_published_heads);
    tcase_add_test(tests, gated_delta_net_needs_the_published_heads);
    tcase_add_test(tests, fp8_needs_a_hidden_size_in_sixteens);
    tcase_add_test(tests, ptx_needs_the_minor_version_too);
    tcase_add_test(tests, an_old_driver_is_named_with_both_versions);
    tcase_add_test(tests, a_card_without_code_is_named);
    tcase_add_test(tests, a_busy_device_is_named);
    tcase_add_test(tests, graphs_need_a_driver_and_an_nccl_that_take_them);
    tcase_add_test(tests, sizes_without_kernels_are_refused);
    return "cuda_requirements";
}
