#include "unit.h"

#include <sys/stat.h>
#include <zlib.h>
#include <zstd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"
#include "llmbatch/input/records.h"

#define BYTES(literal)                                                                             \
    { literal, sizeof(literal) - 1 }

typedef enum { PLAIN, GZIP, ZSTD, PACKINGS } Packing;

static uint64_t draws;

static size_t below(size_t limit) {
    return (size_t)(random_key(1, draws++) % limit);
}

static void append_gzip(Buffer *file, Text text) {
    z_stream stream = {.next_in = (Bytef *)text.data, .avail_in = (uInt)text.size};
    ck_assert_int_eq(deflateInit2(&stream, 1, Z_DEFLATED, 31, 8, Z_DEFAULT_STRATEGY), Z_OK);
    stream.avail_out = (uInt)deflateBound(&stream, text.size);
    stream.next_out = (Bytef *)buffer_extend(file, stream.avail_out);
    ck_assert_int_eq(deflate(&stream, Z_FINISH), Z_STREAM_END);
    buffer_truncate(file, file->size - stream.avail_out);
    ck_assert_int_eq(deflateEnd(&stream), Z_OK);
}

static void append_zstd(Buffer *file, Text text) {
    ZSTD_CCtx *context = ZSTD_createCCtx();
    ck_assert(!ZSTD_isError(ZSTD_CCtx_setParameter(context, ZSTD_c_checksumFlag, 1)));
    size_t room = ZSTD_compressBound(text.size);
    size_t size = ZSTD_compress2(context, buffer_extend(file, room), room, text.data, text.size);
    ck_assert(!ZSTD_isError(size));
    buffer_truncate(file, file->size - room + size);
    ZSTD_freeCCtx(context);
}

/* In `pieces` members or frames, cut at any byte. */
static Buffer pack(Text text, Packing packing, int pieces) {
    static void (*const append[])(Buffer *, Text) = {buffer_append_text, append_gzip, append_zstd};
    Buffer file = {0};
    for (; pieces > 0; pieces--) {
        size_t size = pieces == 1 ? text.size : below(text.size + 1);
        append[packing](&file, (Text){text.data, size});
        text = (Text){text.data + size, text.size - size};
    }
    return file;
}

/* Checks that a file fails with `fault`, or else lists as "LINE:JSON|" for each record. */
static void expect_named(const char *name, Text content, const char *listing, const char *fault) {
    char *path = unit_write_file(name, content);
    Error error;
    RecordReader *reader = record_reader_open(&path, 1, &error);
    assert_ok(reader, error);
    Buffer found = {0};
    Record record;
    ReadStatus status = READ_END;
    while ((status = record_reader_next(reader, &record, &error)) == READ_RECORD) {
        buffer_printf(&found, "%d:%.*s|", (int)record.at.line, (int)record.json.size,
                      record.too_large ? "" : record.json.data);
    }
    if (fault) {
        ck_assert_msg(status == READ_FAILED, "no failure with '%s'", fault);
        assert_contains(error.message, fault);
        assert_contains(error.message, path);
    } else {
        assert_ok(status == READ_END, error);
        ck_assert_str_eq(buffer_text(&found).data, listing);
    }
    record_reader_close(reader);
    buffer_free(&found);
    free(path);
}

static void expect_records(Text content, const char *listing) {
    expect_named("rows", content, listing, NULL);
}

static void expect_failure(Text content, const char *fault) {
    expect_named("rows", content, NULL, fault);
}

static const char *const readable[][2] = {
    {"", ""},
    {"\xef\xbb\xbf", ""},
    {"\n \t\r\n", ""},
    {"{}", "1:{}|"},
    {"\xef\xbb\xbf{\"a\":1}\r\n\r\n  {\"a\":2} \r\n{\"a\":3}",
     "1:{\"a\":1}|3:{\"a\":2}|4:{\"a\":3}|"},
    {"\xef\xbb\xbf{}\n\xef\xbb\xbf{}\n", "1:{}|2:{}|"},
    {"[]", ""},
    {"\xef\xbb\xbf [\r\n]\r\n", ""},
    {"[{\"a\":\"]\\\",\\\\\"},{\"b\":[{}]}]", "1:{\"a\":\"]\\\",\\\\\"}|1:{\"b\":[{}]}|"},
    {"[\n {\n  \"a\": 1\n },\n {}\n]\n", "2:{\n  \"a\": 1\n }|5:{}|"},
    {"[{}\n,{}\n]", "1:{}|2:{}|"},
    {"[\n{},\n]", "2:{}|"},
    {"[null, \"x\", 1.5,[1],{}]", "1:null|1:\"x\"|1:1.5|1:[1]|1:{}|"},
    /* JSON Lines whose first line is bad. */
    {"oops", "1:oops|"},
    {"id,prompt\n{\"a\":1}\n", "1:id,prompt|2:{\"a\":1}|"},
    {"[1, 2]\n{\"a\":1}\n", "1:[1, 2]|2:{\"a\":1}|"},
    {"[1,\n{}\n{}\n", "1:[1,|2:{}|3:{}|"},
    {"[{}]\n[{}]\n", "1:[{}]|2:[{}]|"},
    {"{\n{\"a\":1}\n", "1:{|2:{\"a\":1}|"},
    {"{\"a\":\n{\"a\":1}\n{}\n{}\n{}", "1:{\"a\":|2:{\"a\":1}|3:{}|4:{}|5:{}|"},
    {"{\"a\":\"x\n\"}\n{}\n", "1:{\"a\":\"x|2:\"}|3:{}|"},
    {"{'a': 1}\n{'a': 2}\n", "1:{'a': 1}|2:{'a': 2}|"},
};

START_TEST(cuts_records_out_of_files_as_people_save_them) {
    for (Packing packing = PLAIN; packing < PACKINGS; packing++) {
        Buffer file = pack(text_of(readable[_i][0]), packing, 2);
        expect_records(buffer_text(&file), readable[_i][1]);
        buffer_free(&file);
    }
}
END_TEST

static const struct {
    Text content;
    const char *fault;
} unreadable[] = {
    {BYTES("PAR1\x15\x04"), "a Parquet file"},
    {BYTES("PARE\x15\x04"), "encrypted"},
    {BYTES("ARROW1\0\0"), "an Arrow file"},
    {BYTES("\xff\xff\xff\xff\x78\0\0\0"), "an Arrow stream"},
    {BYTES("\xff\xfe{\0}\0"), "UTF-16"},
    {BYTES("\xfe\xff\0{\0}"), "UTF-16"},
    {BYTES("{\0\"\0a\0"), "UTF-16"},
    {BYTES("\xff\xfe\0\0{\0\0\0"), "UTF-32"},
    {BYTES("PK\x03\x04"), "zip"},
    {BYTES("BZh91AY"), "bzip2"},
    {BYTES("\3757zXZ\0\0"), "xz"},
    {BYTES("\x93NUMPY\x01\0"), "binary"},
    {BYTES("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "git lfs pull"},
    {BYTES("id,prompt\n1,hello\n"), "CSV or TSV"},
    {BYTES("\xef\xbb\xbf\"id\";\"prompt\"\r\n1;\"a\n{\"\"b\"\": 1}\"\r\n"), "CSV or TSV"},
    {BYTES("id\tprompt\n1\thello\n"), "CSV or TSV"},
    {BYTES("\"id\",\"prompt\"\n\"1\",\"hello\"\n"), "CSV or TSV"},
    {BYTES("\"Why, then?\"\n\"Caf\\u00e9?\"\n"), "jq -c '{prompt: .}'"},
    {BYTES("\"{\\\"a\\\": 1, \\\"b\\\": 2}\"\n\"{}\"\n"), "jq -c fromjson"},
    {BYTES("Why is the sky blue?\nWhat is rain?\n"), "plain text"},
    {BYTES("{\n  \"prompt\": \"a\"\n}\n{\n  \"prompt\": \"b\"\n}\n"), "jq -c"},
    {BYTES("{\"prompt\": \"a\",\n \"id\": 1}\n"), "jq -c"},
    {BYTES("{\"data\": [\n{\"prompt\": \"a\"}\n]}"), "jq -c"},
    {BYTES("{\n\"a\": 1,\n\"b\": 2,\n\"c\": \"cut"), "jq -c"},
    {BYTES("[{},\n{},\n{}\n{}]"), "line 4: the JSON array is cut or corrupt: a comma"},
    {BYTES("{}\r{}\r"), "carriage return"},
    {BYTES("```json\n[\n{\"a\": 1}\n]\n```\n"), "text before its JSON array"},
    {BYTES("[{},,{}]"), "an element is missing"},
    {BYTES("[{}] x"), "more text follows"},
    {BYTES("[{},\n{\"a\": 1,\n{}]"), "line 3: the JSON array is cut"},
    {BYTES("[{\"a\": \"x},\n{\"a\": \"y}]"), "line 1: the JSON array is cut or corrupt: a string"},
    {BYTES("[{\"a\": \"\0\0\0\"}]"), "NUL"},
};

START_TEST(names_other_formats_and_broken_arrays) {
    for (Packing packing = PLAIN; packing < PACKINGS; packing++) {
        Buffer file = pack(unreadable[_i].content, packing, 1);
        expect_failure(buffer_text(&file), unreadable[_i].fault);
        buffer_free(&file);
    }
}
END_TEST

START_TEST(names_archives_within_archives) {
    char tar[1024] = "rows.jsonl";
    memcpy(tar + 257, "ustar", sizeof "ustar");
    Buffer once = pack((Text){tar, sizeof tar}, GZIP, 1);
    Buffer twice = pack(buffer_text(&once), ZSTD, 1);
    expect_failure(buffer_text(&once), "a tar archive");
    expect_failure(buffer_text(&twice), "compressed twice");
    expect_named("unpacked.jsonl.gz", text_of("{}\n"), "1:{}|", NULL);
    buffer_free(&once);
    buffer_free(&twice);
}
END_TEST

START_TEST(refuses_what_is_no_file_without_blocking) {
    char *fifo = path_join(unit_folder(), "fifo");
    ck_assert_int_eq(mkfifo(fifo, 0600), 0);
    char *good = unit_write_file("good", text_of("{}"));
    char *cases[][2] = {{fifo, "is a pipe"},
                        {"-", "standard input"},
                        {(char *)unit_folder(), "is a folder"},
                        {"absent.jsonl", "No such file"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Error error;
        ck_assert_ptr_null(record_reader_open((char *[]){good, cases[i][0]}, 2, &error));
        assert_contains(error.message, cases[i][1]);
    }
    free(fifo);
    free(good);
}
END_TEST

START_TEST(every_cut_of_an_archive_or_array_fails) {
    static const char *const names[] = {"rows.json", "rows.gz", "rows.zst"};
    const char *text = _i == PLAIN ? "[{\"a\":\"\\\"]\"},\n[1], null ,\"b\"]" : "{\"a\":1}\n{}\n";
    Buffer file = pack(text_of(text), (Packing)_i, 1);
    for (size_t size = _i == PLAIN; size < file.size; size++) {
        expect_named(names[_i], (Text){file.data, size}, NULL, "cut");
    }
    buffer_free(&file);
}
END_TEST

START_TEST(damage_to_an_archive_fails) {
    enum { HEADER = 10 }; /* gzip does not check its date and system */
    Buffer text = {0};
    for (int i = 0; i < 40; i++) {
        buffer_printf(&text, "{\"text\":\"%zu\"}\n", below(1000000));
    }
    Buffer file = pack(buffer_text(&text), (Packing)_i, 1);
    for (size_t at = HEADER; at < file.size; at++) {
        file.data[at] ^= (char)0xff;
        expect_failure(buffer_text(&file), "archive");
        file.data[at] ^= (char)0xff;
    }
    buffer_append_text(&file, text_of("{\"appended\":1}\n"));
    expect_failure(buffer_text(&file), "corrupt");
    buffer_free(&file);
    buffer_free(&text);
}
END_TEST

/* A skippable frame, as pzstd writes, and then a frame with the window of zstd --long=31. */
START_TEST(reads_zstd_with_a_long_window) {
    Text file = BYTES("\x50\x2a\x4d\x18\x01\0\0\0x"
                      "\x28\xb5\x2f\xfd\x00\xa8\x19\0\0{}\n");
    expect_records(file, "1:{}|");
}
END_TEST

START_TEST(passes_over_a_record_beyond_the_limit) {
    bool in_array = _i % 2;
    size_t padding = _i < 2 ? MAX_RECORD_BYTES - 1 : MAX_RECORD_BYTES + MIB;
    Buffer text = {0};
    buffer_append_text(&text, text_of(in_array ? "[{},\n\"" : "{}\n\""));
    memset(buffer_extend(&text, padding), 'x', padding);
    buffer_append_text(&text, text_of(in_array ? "\",\n{}]" : "\"\n{}"));
    Buffer file = pack(buffer_text(&text), ZSTD, 1);
    expect_records(buffer_text(&file), "1:{}|2:|3:{}|");
    buffer_free(&file);
    buffer_free(&text);
}
END_TEST

typedef struct {
    InputPosition at;
    size_t size;
} Written;

typedef ARRAY(Written) WrittenList;

static void append_space(Buffer *text, int64_t *line) {
    static const char *const spaces[] = {" ", "\t", "\n", "\r\n"};
    while (below(3) == 0) {
        size_t kind = below(COUNT_OF(spaces));
        buffer_append_text(text, text_of(spaces[kind]));
        *line += kind >= 2;
    }
}

/* Full of what could mislead a cutter, and now and then longer than the reader's window. */
static void append_record(Buffer *text, bool pretty, int64_t *line) {
    static const char *const pieces[] = {"\\\\", "\\\"", "]", "}", "[", "{", ",", "\\n", "é", "a"};
    buffer_append_text(text,
                       text_of(pretty ? "{\n \"text\": [{\"a\":\n\"" : "{\"text\":[{\"a\":\""));
    *line += pretty ? 2 : 0;
    for (size_t count = below(below(200) == 0 ? 300000 : 1000); count > 0; count--) {
        buffer_append_text(text, text_of(pieces[below(COUNT_OF(pieces))]));
    }
    buffer_append_text(text, text_of("\"}]}"));
}

static Buffer make_text(int64_t file, WrittenList *written) {
    Buffer text = {0};
    bool in_array = below(2);
    int64_t line = 1;
    buffer_printf(&text, "%s%s", below(2) ? "\xef\xbb\xbf" : "", in_array ? "[" : "");
    for (size_t left = below(4) == 0 ? below(2) : below(1000); left > 0; left--) {
        append_space(&text, &line);
        InputPosition at = {(int64_t)written->count, file, (int64_t)text.size, line};
        append_record(&text, in_array && below(2), &line);
        ARRAY_PUSH(written, (Written){at, text.size - (size_t)at.offset});
        append_space(&text, &line);
        if (left > 1) {
            buffer_append_text(&text, text_of(in_array ? "," : "\n"));
            line += !in_array;
        }
    }
    buffer_append_text(&text, text_of(in_array ? "]" : ""));
    return text;
}

static void expect_next(RecordReader *reader, const WrittenList *written, size_t index,
                        const Buffer *texts) {
    Record record;
    Error error = {.message = ""};
    ReadStatus status = record_reader_next(reader, &record, &error);
    assert_ok(status == (index < written->count ? READ_RECORD : READ_END), error);
    if (status == READ_RECORD) {
        Written wanted = written->items[index];
        Text json = {texts[wanted.at.file].data + wanted.at.offset, wanted.size};
        ck_assert_msg(memcmp(&record.at, &wanted.at, sizeof record.at) == 0 &&
                          text_equal(record.json, json),
                      "record %zu", index);
    }
}

START_TEST(any_framing_packing_and_seek_gives_the_records_written) {
    enum { FILES = 3 };
    draws = (uint64_t)_i << 40;
    WrittenList written = {0};
    Buffer texts[FILES];
    char *paths[FILES];
    for (int i = 0; i < FILES; i++) {
        texts[i] = make_text(i, &written);
        Buffer file = pack(buffer_text(&texts[i]), (Packing)below(PACKINGS), 1 + (int)below(4));
        paths[i] = unit_write_file((char[]){(char)('a' + i), '\0'}, buffer_text(&file));
        buffer_free(&file);
    }
    Error error;
    RecordReader *reader = record_reader_open(paths, FILES, &error);
    assert_ok(reader, error);
    for (size_t index = 0; index <= written.count; index++) {
        expect_next(reader, &written, index, texts);
    }
    for (int jump = 0; jump < 16 && written.count > 0; jump++) {
        size_t index = below(written.count);
        assert_ok(record_reader_seek(reader, written.items[index].at, &error), error);
        for (size_t end = index + below(40); index < end; index++) {
            expect_next(reader, &written, index, texts);
        }
    }
    record_reader_close(reader);
    for (int i = 0; i < FILES; i++) {
        buffer_free(&texts[i]);
        free(paths[i]);
    }
    free(written.items);
}
END_TEST

START_TEST(a_seek_beyond_a_file_that_shrank_fails) {
    Buffer file = pack(text_of("{}\n"), (Packing)_i, 1);
    char *path = unit_write_file("rows", buffer_text(&file));
    Error error;
    RecordReader *reader = record_reader_open(&path, 1, &error);
    ck_assert(!record_reader_seek(reader, (InputPosition){5, 0, 100, 6}, &error));
    assert_contains(error.message, "has become shorter");
    record_reader_close(reader);
    buffer_free(&file);
    free(path);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, cuts_records_out_of_files_as_people_save_them, 0,
                        COUNT_OF(readable));
    tcase_add_loop_test(tests, names_other_formats_and_broken_arrays, 0, COUNT_OF(unreadable));
    tcase_add_test(tests, names_archives_within_archives);
    tcase_add_test(tests, refuses_what_is_no_file_without_blocking);
    tcase_add_loop_test(tests, every_cut_of_an_archive_or_array_fails, PLAIN, PACKINGS);
    tcase_add_loop_test(tests, damage_to_an_archive_fails, GZIP, PACKINGS);
    tcase_add_test(tests, reads_zstd_with_a_long_window);
    tcase_add_loop_test(tests, passes_over_a_record_beyond_the_limit, 0, 4);
    tcase_add_loop_test(tests, any_framing_packing_and_seek_gives_the_records_written, 0, 12);
    tcase_add_loop_test(tests, a_seek_beyond_a_file_that_shrank_fails, PLAIN, PACKINGS);
    return "records";
}
