/* The parts of base that handle text: buffers, messages, quantities, files and JSON. */
#include <errno.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/json.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/memory.h"
#include "unit.h"

#define BYTES(literal) ((Text){literal, sizeof(literal) - 1})

START_TEST(a_buffer_grows_holds_nuls_and_stays_terminated) {
    Buffer buffer = {0};
    buffer_truncate(&buffer, 0);
    ck_assert_str_eq(buffer_text(&buffer).data, "");
    for (int i = 0; i < 1000; i++) {
        buffer_printf(&buffer, "%03d%c", i, 0);
    }
    ck_assert_uint_eq(buffer.size, 4000);
    ck_assert_str_eq(buffer.data + 3996, "999");
    buffer_truncate(&buffer, 6);
    buffer_truncate(&buffer, 7);
    ck_assert(text_equal(buffer_text(&buffer), BYTES("000\00000")));
    ck_assert_int_eq(buffer.data[6], 0);
    buffer_free(&buffer);
}
END_TEST

START_TEST(visible_text_has_nothing_that_a_terminal_obeys) {
    const struct {
        Text raw;
        const char *shown;
    } cases[] = {
        {BYTES("naïve 語 🙂"), "naïve 語 🙂"},
        {BYTES("a\n\r\t\0\x1b[2J\x7f"), "a\\n\\r\\t\\x00\\x1b[2J\\x7f"},
        {BYTES("\xc2\x9b\xe2\x80\xa8"), "\\u009b\\u2028"},
        {BYTES("\xe2\x80\xae\xe2\x80\xac\xe2\x81\xa6\xe2\x81\xa9"), "\\u202e\\u202c\\u2066\\u2069"},
        {BYTES("\xe2\x80\x8e\xe2\x80\x8f\xd8\x9c"), "\\u200e\\u200f\\u061c"},
        {BYTES("\xff\xc0\x80 \xed\xa0\x80 \xe2\x82"), "\\xff\\xc0\\x80 \\xed\\xa0\\x80 \\xe2\\x82"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Buffer shown = {0};
        buffer_append_visible(&shown, cases[i].raw);
        ck_assert_str_eq(shown.data, cases[i].shown);
        buffer_free(&shown);
    }
}
END_TEST

START_TEST(errors_gain_context_and_are_cut_to_fit) {
    Error error;
    errno = ENOENT;
    error_set_errno(&error, "cannot open %s", "a%sb");
    error_add_context(&error, "rank %d", 3);
    ck_assert_str_eq(error.message, "rank 3: cannot open a%sb: No such file or directory");
    error_add_context(&error, "%5000d", 1);
    ck_assert_uint_eq(strlen(error.message), sizeof error.message - 1);
}
END_TEST

#define assert_reads(quantity, expected) ck_assert(strcmp((quantity).text, expected) == 0)

START_TEST(quantities_read_well_at_the_edges_of_their_units) {
    assert_reads(readable_count(0), "0");
    assert_reads(readable_count(999), "999");
    assert_reads(readable_count(1002003), "1,002,003");
    assert_reads(readable_count(INT64_MAX), "9,223,372,036,854,775,807");
    assert_reads(readable_count(-1234), "-1,234");
    assert_reads(readable_bytes(1023), "1023 B");
    assert_reads(readable_bytes(1536), "1.5 KiB");
    assert_reads(readable_bytes(MIB - 1), "1.0 MiB");
    assert_reads(readable_bytes(-3 * GIB), "-3.0 GiB");
    assert_reads(readable_seconds(4.24), "4.2 s");
    assert_reads(readable_seconds(59.99), "1m00s");
    assert_reads(readable_seconds(185), "3m05s");
    assert_reads(readable_seconds(3600), "1h00m");
    assert_reads(readable_seconds(100 * 3600 + 7 * 60), "100h07m");
}
END_TEST

START_TEST(files_and_folders_name_what_goes_wrong) {
    Error error;
    Buffer content = {0};
    char *folder = path_join(unit_folder(), "a//b/");
    assert_ok(make_directories(folder, &error), error);
    assert_ok(make_directories(folder, &error), error);
    ck_assert(!file_read(folder, &content, &error));
    assert_contains(error.message, "a//b/: Is a directory");
    char *path = unit_write_file("a/b/marked", text_of("\xef\xbb\xbfhi"));
    assert_ok(file_read_text(path, &content, &error), error);
    ck_assert_str_eq(content.data, "hi");
    ck_assert(!make_directories(path, &error));
    assert_contains(error.message, path);
    buffer_free(&content);
    free(path), free(folder);
}
END_TEST

START_TEST(json_files_are_read_as_they_are_saved) {
    Error error;
    free(unit_write_file("good",
                         text_of("\xef\xbb\xbf{\"huge\": 1000000000000000019884624838656,\r\n"
                                 "\"none\": null, \"text\": \"a\\u0000b\"}")));
    json_t *good = json_read_model_file(unit_folder(), "good", true, &error);
    assert_ok(good, error);
    ck_assert(json_real_value(json_member(good, "huge")) == 1e30);
    ck_assert_ptr_null(json_member(good, "none"));
    ck_assert(text_equal(json_text(json_member(good, "text")), BYTES("a\0b")));
    ck_assert_uint_eq(json_text(json_member(good, "absent")).size, 0);
    json_decref(good);

    json_t *optional = json_read_model_file(unit_folder(), "absent", false, &error);
    ck_assert(json_is_object(optional) && json_object_size(optional) == 0);
    json_decref(optional);
    ck_assert_ptr_null(json_read_model_file(unit_folder(), "absent", true, &error));
    assert_contains(error.message, "absent: No such file");

    static const char *const faults[][2] = {{"{\n\"a\": }", "bad, line 2: not valid JSON"},
                                            {"", "not valid JSON"},
                                            {"[1]", "must hold a JSON object"}};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        free(unit_write_file("bad", text_of(faults[i][0])));
        ck_assert_ptr_null(json_read_model_file(unit_folder(), "bad", false, &error));
        assert_contains(error.message, faults[i][1]);
    }
}
END_TEST

START_TEST(whole_numbers_may_be_written_as_reals) {
    json_t *values = json_loads("[-3, 1e2, 101, -4.0, 2.5, 1e300, \"7\", true, null]", 0, NULL);
    int64_t number = 0;
    ck_assert(json_whole_number(json_array_get(values, 0), -3, 100, &number) && number == -3);
    ck_assert(json_whole_number(json_array_get(values, 1), -3, 100, &number) && number == 100);
    for (size_t i = 2; i <= json_array_size(values); i++) { /* the last is absent */
        ck_assert(!json_whole_number(json_array_get(values, i), -3, 100, &number));
    }
    json_decref(values);
}
END_TEST

START_TEST(any_bytes_can_be_written_as_json) {
    json_t *list = json_array();
    json_push(list, json_string_lossy(BYTES("é\xff\0\"")));
    json_push(list, json_string_lossy(BYTES("")));
    json_t *object = json_object();
    json_put(object, "list", list);
    Buffer written = {0};
    json_write(&written, object, JSON_COMPACT | JSON_ENSURE_ASCII);
    ck_assert_str_eq(written.data, "{\"list\":[\"\\u00E9\\uFFFD\\u0000\\\"\",\"\"]}");
    buffer_free(&written);
    json_decref(object);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, a_buffer_grows_holds_nuls_and_stays_terminated);
    tcase_add_test(tests, visible_text_has_nothing_that_a_terminal_obeys);
    tcase_add_test(tests, errors_gain_context_and_are_cut_to_fit);
    tcase_add_test(tests, quantities_read_well_at_the_edges_of_their_units);
    tcase_add_test(tests, files_and_folders_name_what_goes_wrong);
    tcase_add_test(tests, json_files_are_read_as_they_are_saved);
    tcase_add_test(tests, whole_numbers_may_be_written_as_reals);
    tcase_add_test(tests, any_bytes_can_be_written_as_json);
    return "base text";
}
