#include <math.h>
#include <stdlib.h>

#include "../../src/serve/routes/numerals.h"
#include "llmbatch/base/json.h"
#include "llmbatch/base/number_type.h"
#include "unit.h"

/* As a client does it: by a JSON parser, to a double and then to a float. */
static bool reads_back(float value) {
    char text[MAX_NUMERAL_BYTES];
    size_t size = (size_t)(numeral_of_float(text, value) - text);
    json_t *number = json_loadb(text, size, JSON_DECODE_ANY, NULL);
    bool is_same = json_is_real(number) &&
                   float_to_bits((float)json_real_value(number)) == float_to_bits(value);
    json_decref(number);
    return is_same;
}

START_TEST(floats_read_back_as_their_bits) {
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 65521) {
        float value = float_from_bits((uint32_t)bits);
        if (isfinite(value) && !reads_back(value)) {
            ck_abort_msg("%a", (double)value);
        }
    }
    ck_assert(reads_back(-0.0F));
}
END_TEST

START_TEST(so_do_those_around_each_power_of_ten) {
    for (int power = -12; power <= 5; power++) {
        uint32_t middle = float_to_bits(-powf(10, (float)power));
        for (uint32_t bits = middle - 8; bits <= middle + 8; bits++) {
            ck_assert(reads_back(float_from_bits(bits)));
        }
    }
}
END_TEST

START_TEST(counts_are_plain_digits) {
    char text[3 * MAX_NUMERAL_BYTES] = "";
    char *at = numeral_of_count(text, 0);
    *at++ = ' ';
    at = numeral_of_count(at, 151000);
    *at++ = ' ';
    *numeral_of_count(at, UINT32_MAX) = '\0';
    ck_assert_str_eq(text, "0 151000 4294967295");
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, floats_read_back_as_their_bits);
    tcase_add_test(tests, so_do_those_around_each_power_of_ten);
    tcase_add_test(tests, counts_are_plain_digits);
    return "numerals";
}
