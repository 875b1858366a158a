#include "llmbatch/base/random.h"
#include "unit.h"

enum { SIDE = 32, CELLS = SIDE * SIDE, SAMPLES = 200 * CELLS };

/* SplitMix64's first outputs from the seed 0, and MurmurHash3 of no bytes with the seeds 1 and -1.
 */
START_TEST(the_mixers_give_their_published_values) {
    ck_assert_uint_eq(random_key(0, 0), 0xe220a8397b1dcdafULL);
    ck_assert_uint_eq(random_key(0, 1), 0x6e789e6aa1b965f4ULL);
    ck_assert_uint_eq(random_scramble(1), 0x514e28b7U);
    ck_assert_uint_eq(random_scramble(UINT32_MAX), 0x81f16f39U);
}
END_TEST

static float draw(uint64_t seed, uint32_t position, uint32_t id) {
    return random_uniform(random_key(random_key(seed, 0), position), id);
}

/* Neighbours that a job's draws have: the next id, position or seed, along ids or positions. */
static const struct {
    uint32_t seed, position, id;
    bool along_ids;
} neighbours[] = {{0, 0, 1, true},  {0, 0, 1, false}, {0, 1, 0, true},
                  {0, 1, 0, false}, {1, 0, 0, true},  {1, 0, 0, false}};

/* Pairs fill the unit square evenly only if each is uniform and the two are independent. */
START_TEST(neighbouring_draws_are_uniform_and_independent) {
    int counts[SIDE][SIDE] = {{0}};
    for (uint32_t i = 0; i < SAMPLES; i++) {
        uint32_t id = neighbours[_i].along_ids ? 2 * i : 0;
        uint32_t position = neighbours[_i].along_ids ? 0 : 2 * i;
        float x = draw(0, position, id);
        float y =
            draw(neighbours[_i].seed, position + neighbours[_i].position, id + neighbours[_i].id);
        counts[(int)(x * SIDE)][(int)(y * SIDE)]++;
    }
    double expected = (double)SAMPLES / CELLS;
    double chi_square = 0;
    for (int cell = 0; cell < CELLS; cell++) {
        int count = counts[cell / SIDE][cell % SIDE];
        chi_square += (count - expected) * (count - expected) / expected;
    }
    assert_near(chi_square, CELLS - 1, 4 * sqrt(2 * (CELLS - 1)));
}
END_TEST

START_TEST(the_extreme_draws_stay_inside_the_interval) {
    const uint64_t gives_zero = 0;
    const uint64_t gives_all_ones = 0x331da083ULL << 32;
    ck_assert_uint_eq(random_bits(gives_zero, 0), 0);
    ck_assert_uint_eq(random_bits(gives_all_ones, 0), UINT32_MAX);
    ck_assert(random_uniform(gives_zero, 0) == 0x1p-33F);
    ck_assert(random_uniform(gives_all_ones, 0) == 1 - 0x1p-24F);
}
END_TEST

START_TEST(gumbel_noise_is_accurate_at_both_ends) {
    for (int halvings = 1; halvings <= 33; halvings++) {
        const float ends[] = {ldexpf(1, -halvings), 1 - ldexpf(1, -MIN(halvings, 24))};
        for (size_t i = 0; i < COUNT_OF(ends); i++) {
            assert_near(gumbel_noise(ends[i]), -log(-log(1 - (double)ends[i])), 2e-6);
            assert_that(gumbel_noise(ends[i]) <= -logf(ends[i]));
        }
    }
}
END_TEST

START_TEST(dummy_weights_have_their_deviation_and_fit_bfloat16) {
    double sum = 0;
    double squares = 0;
    for (uint64_t i = 0; i < SAMPLES; i++) {
        float weight = random_weight(3, i);
        assert_that((float_to_bits(weight) & 0xffff) == 0);
        sum += weight;
        squares += (double)weight * weight;
    }
    assert_near(sum / SAMPLES, 0, 4 * 0.02 / sqrt(SAMPLES));
    assert_near(sqrt(squares / SAMPLES), 0.02, 4 * 0.02 / sqrt(2 * SAMPLES));
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, the_mixers_give_their_published_values);
    tcase_add_loop_test(tests, neighbouring_draws_are_uniform_and_independent, 0,
                        COUNT_OF(neighbours));
    tcase_add_test(tests, the_extreme_draws_stay_inside_the_interval);
    tcase_add_test(tests, gumbel_noise_is_accurate_at_both_ends);
    tcase_add_test(tests, dummy_weights_have_their_deviation_and_fit_bfloat16);
    return "random";
}
