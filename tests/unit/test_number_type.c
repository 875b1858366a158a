/* Every 16-bit number against IEEE 754's definition, and the rounding between every two. */
#include <float.h>

#include "llmbatch/base/number_type.h"
#include "unit.h"

typedef struct {
    NumberType type;
    int fraction_bits, bias;
    uint16_t infinity;
} Format;

static const Format formats[] = {{TYPE_FLOAT16, 10, 15, 0x7c00}, {TYPE_BFLOAT16, 7, 127, 0x7f80}};

enum { SIGN = 0x8000 };

/* For infinity, the number that would follow the greatest. */
static double defined_value(const Format *format, unsigned magnitude) {
    int exponent = (int)(magnitude >> format->fraction_bits);
    unsigned one = 1U << format->fraction_bits;
    return ldexp(magnitude % one + (exponent > 0 ? one : 0),
                 MAX(exponent, 1) - format->bias - format->fraction_bits);
}

static uint16_t narrow(const Format *format, float value) {
    uint16_t bits = 0;
    numbers_from_float(&bits, format->type, &value, 1);
    return bits;
}

START_TEST(every_number_widens_exactly_from_any_address) {
    const Format *format = &formats[_i];
    static char stored[1 + 2 * 65536];
    static float values[65536];
    for (size_t bits = 0; bits < COUNT_OF(values); bits++) {
        memcpy(stored + 1 + 2 * bits, &(uint16_t){(uint16_t)bits}, 2);
    }
    numbers_to_float(values, stored + 1, format->type, COUNT_OF(values));
    for (unsigned bits = 0; bits < COUNT_OF(values); bits++) {
        unsigned magnitude = bits % SIGN;
        double expected =
            magnitude < format->infinity ? defined_value(format, magnitude) : INFINITY;
        assert_that(magnitude > format->infinity ? isnan(values[bits])
                                                 : fabsf(values[bits]) == expected);
        assert_that(float_to_bits(values[bits]) >> 31 == bits / SIGN);
    }
}
END_TEST

START_TEST(narrowing_rounds_to_nearest_and_ties_to_even) {
    const Format *format = &formats[_i];
    for (unsigned below = 0; below < format->infinity; below++) {
        double exact = defined_value(format, below);
        float tie = (float)((exact + defined_value(format, below + 1)) / 2);
        const float values[] = {(float)exact, nextafterf(tie, 0), tie, nextafterf(tie, INFINITY)};
        const unsigned expected[] = {below, below, below + below % 2, below + 1};
        for (size_t i = 0; i < COUNT_OF(values); i++) {
            assert_that(narrow(format, values[i]) == expected[i]);
            assert_that(narrow(format, -values[i]) == expected[i] + SIGN);
        }
    }
    ck_assert_uint_eq(narrow(format, FLT_TRUE_MIN), 0);
    ck_assert_uint_eq(narrow(format, FLT_MAX), format->infinity);
    ck_assert_uint_eq(narrow(format, -INFINITY), format->infinity + SIGN);
    static const uint32_t not_numbers[] = {0x7f800001, 0x7fc00000, 0x7fffffff, 0xffffffff};
    for (size_t i = 0; i < COUNT_OF(not_numbers); i++) {
        ck_assert_uint_gt(narrow(format, float_from_bits(not_numbers[i])) % SIGN, format->infinity);
    }
}
END_TEST

#ifdef __FLT16_MANT_DIG__
START_TEST(float16_agrees_with_the_compiler) {
    for (uint32_t bits = 0; bits <= float_to_bits(INFINITY); bits += 4099) {
        __extension__ _Float16 expected = (_Float16)float_from_bits(bits);
        uint16_t half = narrow(&formats[0], float_from_bits(bits));
        assert_that(memcmp(&half, &expected, sizeof half) == 0);
    }
}
END_TEST
#endif

static uint8_t narrow_to_fp8(float value) {
    uint8_t byte = 0;
    numbers_from_float(&byte, TYPE_FLOAT8, &value, 1);
    return byte;
}

START_TEST(fp8_widens_exactly_rounds_to_even_and_saturates) {
    const Format e4m3 = {TYPE_FLOAT8, 3, 7, 0};
    for (unsigned bits = 0; bits < 256; bits++) {
        unsigned magnitude = bits % 128;
        float sign = bits < 128 ? 1 : -1;
        float value = 0;
        numbers_to_float(&value, &(uint8_t){(uint8_t)bits}, TYPE_FLOAT8, 1);
        assert_that(magnitude == 127 ? isnan(value)
                                     : value == sign * defined_value(&e4m3, magnitude));
        assert_that(narrow_to_fp8(value) == bits);
        if (magnitude < 126) {
            float middle = (value + sign * (float)defined_value(&e4m3, magnitude + 1)) / 2;
            assert_that(narrow_to_fp8(nextafterf(middle, 0)) == bits);
            assert_that(narrow_to_fp8(middle) == bits + bits % 2);
            assert_that(narrow_to_fp8(nextafterf(middle, 2 * middle)) == bits + 1);
        }
    }
    ck_assert(defined_value(&e4m3, 126) == FLOAT8_MAX);
    ck_assert(narrow_to_fp8(470) == 126 && narrow_to_fp8(-INFINITY) == 254);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, fp8_widens_exactly_rounds_to_even_and_saturates);
    tcase_add_loop_test(tests, every_number_widens_exactly_from_any_address, 0, COUNT_OF(formats));
    tcase_add_loop_test(tests, narrowing_rounds_to_nearest_and_ties_to_even, 0, COUNT_OF(formats));
#ifdef __FLT16_MANT_DIG__
    tcase_add_test(tests, float16_agrees_with_the_compiler);
#endif
    return "number types";
}
