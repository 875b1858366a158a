#include <dirent.h>
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/store/folder.h"
#include "llmbatch/store/part_check.h"
#include "llmbatch/store/part_reader.h"
#include "llmbatch/store/part_writer.h"
#include "unit.h"

enum { PARTS = 3 };

/* A record a part, a vocabulary of 2, and its best entry stored as float32. */
static const char manifest_text[] =
    "{\"format\": \"llmbatch\", \"format_version\": 1,"
    "\"job_id\": \"40d53a88eb3235a21eb07267c94489b2\", \"date\": \"2026-01-31T23:59:59Z\","
    "\"inputs\": [{\"path\": \"in\", \"records\": 3}],"
    "\"model\": {\"path\": \"m\"}, \"tokenizer\": null,"
    "\"settings\": {\"top_p\": 0.9}, \"vocab_size\": 2, \"logprobs\": 1, \"store\": \"float32\","
    "\"mass\": 1, \"draws\": 0, \"kd_temperatures\": [],"
    "\"tensor_parallel_size\": 4, \"shard_count\": 2,"
    "\"first_task\": 0, \"task_step\": 0, \"parts\": ["
    "{\"record_start\": 0, \"record_end\": 1, \"file\": 0, \"offset\": 0, \"line\": 1,"
    "\"hash\": \"fffffffffffffffe\"},"
    "{\"record_start\": 1, \"record_end\": 2, \"file\": 0, \"offset\": 5000000000, \"line\": 2,"
    "\"hash\": \"0000000000000001\"},"
    "{\"record_start\": 2, \"record_end\": 3, \"file\": 0, \"offset\": 6000000000, \"line\": 3,"
    "\"hash\": \"0000000000000002\"}]}";

/* HDF5 1.10 leaks a header whose checksum is wrong. */
__attribute__((visibility("default"))) const char *__lsan_default_suppressions(void);
const char *__lsan_default_suppressions(void) {
    return "leak:libhdf5";
}

static const char *folder;
static Manifest *manifest;

static void start_job(void) {
    Error error;
    folder = unit_folder();
    manifest = manifest_parse(text_of(manifest_text), &error);
    assert_ok(manifest && manifest_publish(folder, manifest, &error), error);
}

static void end_job(void) {
    manifest_free(manifest);
}

static int count_files(void) {
    DIR *directory = opendir(folder);
    REQUIRE(directory);
    int count = 0;
    while (readdir(directory)) {
        count++;
    }
    closedir(directory);
    return count - 2;
}

/* One row of zeros, which the teacher takes for tosses of a coin. */
static bool add_row(PartWriter *writer, int64_t part, int32_t length, Error *error) {
    int32_t *tokens = NEW_ARRAY(int32_t, length);
    StoredRow row = {.at = manifest->parts[part].start,
                     .sample_count = 1,
                     .tokens = tokens,
                     .token_count = length,
                     .finish = FINISH_SCORED};
    bool ok = part_writer_add_row(writer, &row, error);
    const float half = logf(0.5F);
    for (int32_t position = 1; ok && position < length; position++) {
        struct {
            TargetHead head;
            int32_t id;
            float logprob;
        } target = {{position, half, -half, half}, 0, half};
        ok = part_writer_add_targets(writer, &target, 1, error);
    }
    free(tokens);
    return ok;
}

static PartWriter *open_writer(int64_t part, Error *error) {
    return part_writer_open(folder, manifest, part, &(PartOrigin){"cpu", 1}, NULL, error);
}

static bool try_write_part(int64_t part, int32_t length, Error *error) {
    PartWriter *writer = open_writer(part, error);
    int64_t bytes = 0;
    bool ok = writer && add_row(writer, part, length, error) &&
              part_writer_publish(writer, &bytes, error);
    part_writer_close(writer);
    return ok;
}

static void write_part(int64_t part, int32_t length) {
    Error error;
    assert_ok(try_write_part(part, length, &error), error);
}

static int64_t checked_tokens(int64_t part) {
    Error error;
    PartFindings findings;
    assert_ok(part_check(folder, manifest, part, &findings, &error), error);
    return findings.counts.tokens;
}

static bool finish(void) {
    Error error;
    bool complete = false;
    assert_ok(folder_finish(folder, manifest, &complete, &error), error);
    return complete;
}

static void complete_job(void) {
    for (int64_t part = 0; part < PARTS; part++) {
        write_part(part, 2);
    }
    ck_assert(finish());
}

static void remove_named(const char *name) {
    char *path = path_join(folder, name);
    ck_assert_int_eq(unlink(path), 0);
    free(path);
}

static void assert_file_contains(const char *name, const char *part) {
    Error error;
    Buffer text = {0};
    char *path = path_join(folder, name);
    assert_ok(file_read(path, &text, &error), error);
    assert_contains(text.data, part);
    buffer_free(&text);
    free(path);
}

START_TEST(the_first_manifest_stays) {
    Error error;
    manifest->share_count = 7;
    assert_ok(manifest_publish(folder, manifest, &error), error);
    Manifest *found = manifest_require(folder, &error);
    assert_ok(found, error);
    ck_assert_int_eq(found->share_count, 2);
    ck_assert_int_eq(found->tensor_parallel_size, 4);
    ck_assert_uint_eq(found->parts[0].hash, UINT64_MAX - 1);
    ck_assert_int_eq(found->parts[1].start.offset, 5000000000);
    assert_file_contains(MANIFEST_NAME, "\"top_p\": 0.9\n");
    ck_assert_int_eq(count_files(), 1);
    manifest_free(found);
}
END_TEST

START_TEST(a_damaged_manifest_is_refused_by_name) {
    static const char *const cases[][3] = {
        {"llmbatch", "another!", "not a manifest of llmbatch"},
        {"version\": 1", "version\": 2", "format_version 2"},
        {"40d5", "40dG", "\"job_id\""},
        {"\"path\": \"in", "\"past\": \"in", "\"inputs\""},
        {"float32", "float64", "\"store\""},
        {"count\": 2", "count\": 0", "\"shard_count\""},
        {"start\": 2", "start\": 1", "part 2: \"record_start\""},
        {"file\": 0", "file\": 1", "part 0: \"file\""},
        {"0.9", "0.8", "not those that its job_id stands for"},
        {"end\": 3", "end\": 4", "its parts have 4 records, and its inputs 3"},
        {"6000000000", "4000000000", "part 2 does not start where"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *text = string_copy(manifest_text);
        memcpy(strstr(text, cases[i][0]), cases[i][1], strlen(cases[i][1]));
        Error error;
        ck_assert_ptr_null(manifest_parse(text_of(text), &error));
        assert_contains(error.message, cases[i][2]);
        free(text);
    }
}
END_TEST

START_TEST(a_part_appears_when_published_and_never_changes) {
    Error error;
    bool has_output = true;
    PartWriter *late = open_writer(0, &error);
    assert_ok(late && add_row(late, 0, 9, &error), error);
    assert_ok(folder_has_output(folder, &has_output, &error), error);
    ck_assert(!has_output);
    write_part(0, 5);
    int64_t bytes = 0;
    assert_ok(part_writer_publish(late, &bytes, &error), error);
    part_writer_close(late);
    ck_assert_int_eq(checked_tokens(0), 5);
    ck_assert_int_eq(count_files(), 2);
}
END_TEST

START_TEST(a_writer_whose_draft_was_swept_has_not_failed) {
    Error error;
    PartWriter *late = open_writer(1, &error);
    assert_ok(late, error);
    ck_assert(!finish());
    ck_assert_int_eq(count_files(), 2);
    complete_job();
    ck_assert_int_eq(count_files(), PARTS + 2);
    int64_t bytes = 0;
    assert_ok(add_row(late, 1, 9, &error) && part_writer_publish(late, &bytes, &error), error);
    part_writer_close(late);
    ck_assert_int_eq(checked_tokens(1), 2);
}
END_TEST

START_TEST(a_file_that_cannot_grow_is_never_published) {
    write_part(0, 2);
    struct rlimit before;
    REQUIRE(signal(SIGXFSZ, SIG_IGN) != SIG_ERR && getrlimit(RLIMIT_FSIZE, &before) == 0);
    for (rlim_t limit = 0; limit < 6000; limit += 1000) {
        Error error;
        Error unused;
        REQUIRE(setrlimit(RLIMIT_FSIZE, &(struct rlimit){limit, before.rlim_max}) == 0);
        bool wrote = try_write_part(1, 70000, &error);
        bool was_done_by_another = try_write_part(0, 70000, &unused);
        REQUIRE(setrlimit(RLIMIT_FSIZE, &before) == 0);
        ck_assert(!wrote && was_done_by_another);
        assert_contains(error.message, "part-000001.h5: File too large");
        ck_assert_int_eq(count_files(), 2);
    }
    write_part(1, 70000);
    ck_assert_int_eq(checked_tokens(1), 70000);
}
END_TEST

static void *write_and_check(void *part) {
    Error error;
    PartFindings findings;
    bool ok = try_write_part(*(int64_t *)part, 140000, &error) &&
              part_check(folder, manifest, *(int64_t *)part, &findings, &error);
    *(int64_t *)part = ok ? findings.counts.tokens : -1;
    return NULL;
}

START_TEST(threads_write_and_read_at_once) {
    int64_t results[2 * PARTS];
    pthread_t threads[2 * PARTS];
    for (int i = 0; i < 2 * PARTS; i++) {
        results[i] = i % PARTS;
        threads[i] = thread_start("writer", write_and_check, &results[i]);
    }
    for (int i = 0; i < 2 * PARTS; i++) {
        thread_join(threads[i]);
        ck_assert_int_eq(results[i], 140000);
    }
}
END_TEST

START_TEST(counts_go_by_shard_and_refuse_another_job) {
    write_part(1, 5);
    write_part(2, 7);
    Error error;
    PartCounts counts;
    bool complete = false;
    assert_ok(folder_finish_share(folder, manifest, 0, 1, &counts, &complete, &error), error);
    ck_assert(counts.parts == 2 && counts.records == 2 && counts.targets == 10);
    assert_ok(folder_finish_share(folder, manifest, 0, 2, &counts, &complete, &error), error);
    ck_assert(counts.parts == 1 && counts.tokens == 7 && counts.finishes[FINISH_SCORED] == 1);
    manifest->job_id[0] ^= 1;
    ck_assert(!folder_finish_share(folder, manifest, 0, 1, &counts, &complete, &error));
    assert_contains(error.message, "part-000001.h5: it belongs to another job");
}
END_TEST

START_TEST(success_follows_parts_that_are_redone) {
    complete_job();
    remove_named("part-000001.h5");
    write_part(1, 100);
    ck_assert(finish());
    assert_file_contains(SUCCESS_NAME, "\"targets\": 99,");
    remove_named("part-000001.h5");
    ck_assert(!finish());
    ck_assert_int_eq(count_files(), PARTS);
}
END_TEST

START_TEST(clearing_spares_what_others_made) {
    Error error;
    complete_job();
    const char *const others[] = {"notes.txt", "part-1.h5", "part-000001.h5.bak", ".llmbatch-.tmp"};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        free(unit_write_file(others[i], text_of("mine")));
    }
    remove_named(MANIFEST_NAME);
    assert_ok(folder_clear(folder, &error), error);
    ck_assert_int_eq(count_files(), COUNT_OF(others));

    const char *const same_names[] = {MANIFEST_NAME, SUCCESS_NAME, "part-000000.h5"};
    for (size_t i = 0; i < COUNT_OF(same_names); i++) {
        free(unit_write_file(same_names[i], text_of("{}")));
        ck_assert(!folder_clear(folder, &error));
        assert_contains(error.message, same_names[i]);
        remove_named(same_names[i]);
    }

    free(unit_write_file(MANIFEST_NAME, (Text){manifest_text, 50}));
    free(unit_write_file("part-000000.h5", text_of("damaged")));
    assert_ok(folder_clear(folder, &error), error);
    ck_assert_int_eq(count_files(), COUNT_OF(others));
}
END_TEST

START_TEST(probe_and_scratch_leave_nothing) {
    Error error;
    assert_ok(folder_probe(folder, &error), error);
    int scratch = folder_open_scratch(folder, &error);
    assert_ok(scratch >= 0, error);
    char byte = 0;
    ck_assert(file_write_at(scratch, "x", 1, 9) && file_read_at(scratch, &byte, 1, 9));
    ck_assert_int_eq(byte, 'x');
    ck_assert_int_eq(count_files(), 1);
    ck_assert_int_eq(close(scratch), 0);
}
END_TEST

START_TEST(a_writer_whose_folder_was_cleared_names_the_cause) {
    Error error;
    PartWriter *writer = open_writer(0, &error);
    assert_ok(writer && add_row(writer, 0, 2, &error) && folder_clear(folder, &error), error);
    int64_t bytes = 0;
    ck_assert(!part_writer_publish(writer, &bytes, &error));
    assert_contains(error.message, "--overwrite");
    part_writer_close(writer);
    ck_assert_int_eq(count_files(), 0);
}
END_TEST

START_TEST(nothing_is_published_once_drafts_are_abandoned) {
    Error error;
    PartWriter *writer = open_writer(0, &error);
    assert_ok(writer && add_row(writer, 0, 2, &error), error);
    folder_abandon_drafts();
    ck_assert_int_eq(count_files(), 1);
    int64_t bytes = 0;
    ck_assert(!part_writer_publish(writer, &bytes, &error));
    ck_assert_ptr_null(open_writer(1, &error));
    part_writer_close(writer);
    ck_assert_int_eq(count_files(), 1);
}
END_TEST

/* Every item of every column, and every line of JSON. */
static void read_everything(const char *path, Buffer *content) {
    Error error;
    PartReader *reader = part_reader_open(path, manifest, 0, &error);
    assert_ok(reader, error);
    const PartCounts *counts = part_reader_counts(reader);
    const int64_t lengths[] = {counts->rows, counts->rows + 1, counts->tokens, counts->targets};
    for (ColumnId id = 0; id < COLUMN_COUNT; id++) {
        Column column = column_describe(id, &manifest->format);
        if (column.axis == PER_BYTE) {
            json_t *object = NULL;
            Text line;
            assert_ok(part_reader_next_json(reader, id, &object, &line, &error), error);
            buffer_append_text(content, line);
            json_decref(object);
        } else if (column.present) {
            int64_t length = lengths[column.axis];
            char *items = buffer_extend(content, (size_t)length * column_item_size(&column));
            assert_ok(part_reader_read(reader, id, 0, length, items, &error), error);
        }
    }
    part_reader_close(reader);
}

/* A zstd frame has a few bits that do not bear on its content. The first size gives datasets of one
 * chunk; the second gives datasets with an index. */
START_TEST(no_flipped_bit_changes_a_value_unnoticed) {
    const int32_t lengths[] = {10, 66000};
    const size_t strides[] = {3, 61};
    write_part(0, lengths[_i]);
    char *path = part_path(folder, 0);
    Error error;
    Buffer file = {0};
    Buffer sound = {0};
    assert_ok(file_read(path, &file, &error), error);
    read_everything(path, &sound);
    int descriptor = open(path, O_WRONLY);
    for (size_t offset = 0; offset < file.size; offset += strides[_i]) {
        char flipped = (char)(file.data[offset] ^ 1 << offset % 8);
        REQUIRE(file_write_at(descriptor, &flipped, 1, (int64_t)offset));
        if (part_check(folder, manifest, 0, &(PartFindings){0}, &error)) {
            Buffer content = {0};
            read_everything(path, &content);
            ck_assert(text_equal(buffer_text(&content), buffer_text(&sound)));
            buffer_free(&content);
        }
        REQUIRE(file_write_at(descriptor, &file.data[offset], 1, (int64_t)offset));
    }
    ck_assert_int_eq(close(descriptor), 0);
    buffer_free(&sound);
    buffer_free(&file);
    free(path);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_checked_fixture(tests, start_job, end_job);
    tcase_add_test(tests, the_first_manifest_stays);
    tcase_add_test(tests, a_damaged_manifest_is_refused_by_name);
    tcase_add_test(tests, a_part_appears_when_published_and_never_changes);
    tcase_add_test(tests, a_writer_whose_draft_was_swept_has_not_failed);
    tcase_add_test(tests, a_file_that_cannot_grow_is_never_published);
    tcase_add_test(tests, threads_write_and_read_at_once);
    tcase_add_test(tests, counts_go_by_shard_and_refuse_another_job);
    tcase_add_test(tests, success_follows_parts_that_are_redone);
    tcase_add_test(tests, clearing_spares_what_others_made);
    tcase_add_test(tests, a_writer_whose_folder_was_cleared_names_the_cause);
    tcase_add_test(tests, probe_and_scratch_leave_nothing);
    tcase_add_loop_test(tests, no_flipped_bit_changes_a_value_unnoticed, 0, 2);
    tcase_add_test(tests, nothing_is_published_once_drafts_are_abandoned);
    return "store";
}
