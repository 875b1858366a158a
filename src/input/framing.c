#include "framing.h"

#include "file_kind.h"
#include "llmbatch/base/json.h"

typedef struct {
    size_t offset;
    Text magic;
    const char *name, *cure;
} ForeignFormat;

#define BYTES(literal)                                                                             \
    { literal, sizeof(literal) - 1 }

static const char unpack_cure[] = "unpack it, and if you like compress its JSON Lines with zstd";
static const char utf16_cure[] = "save it as UTF-8, or convert it with iconv -f UTF-16 -t UTF-8";
static const char utf32_cure[] = "save it as UTF-8, or convert it with iconv -f UTF-32 -t UTF-8";

static const ForeignFormat foreign_formats[] = {
    {0, BYTES("PARE"), "an encrypted Parquet file", "write it again without encryption"},
    {0, BYTES("FEA1"), "a Feather file of version 1", "write it again as version 2, or as Parquet"},
    {0, BYTES("\xff\xfe\0\0"), "UTF-32 text", utf32_cure},
    {0, BYTES("\0\0\xfe\xff"), "UTF-32 text", utf32_cure},
    {0, BYTES("\xff\xfe"), "UTF-16 text", utf16_cure},
    {0, BYTES("\xfe\xff"), "UTF-16 text", utf16_cure},
    {0, BYTES("{\0"), "UTF-16 text", utf16_cure},
    {0, BYTES("[\0"), "UTF-16 text", utf16_cure},
    {0, BYTES("\0{"), "UTF-16 text", utf16_cure},
    {0, BYTES("\0["), "UTF-16 text", utf16_cure},
    {0, BYTES("PK\x03\x04"), "a zip archive or a spreadsheet",
     "unpack it, or export its rows as JSON Lines"},
    {0, BYTES("BZh"), "a bzip2 archive", unpack_cure},
    {0, BYTES("\3757zXZ\0"), "an xz archive", unpack_cure},
    {0, BYTES("\x04\x22\x4d\x18"), "an lz4 archive", unpack_cure},
    {0, BYTES("7z\xbc\xaf\x27\x1c"), "a 7z archive", unpack_cure},
    {257, BYTES("ustar\0"), "a tar archive", unpack_cure},
    {257, BYTES("ustar  \0"), "a tar archive", unpack_cure},
    {0, BYTES("\x1f\x8b"), "compressed twice", "unpack it once"},
    {0, BYTES("\x28\xb5\x2f\xfd"), "compressed twice", "unpack it once"},
    {0, BYTES("\x89HDF"), "an HDF5 file", "if it is a part of a job's output, name its folder"},
    {0, BYTES("version https://git-lfs"), "a Git LFS pointer, not the data",
     "fetch the data with git lfs pull"},
};

static Text after(Text text, size_t count) {
    count = MIN(count, text.size);
    return (Text){text.data + count, text.size - count};
}

static Text after_space(Text text) {
    size_t count = 0;
    while (count < text.size && is_json_space(text.data[count])) {
        count++;
    }
    return after(text, count);
}

/* Takes the next non-blank line off `rest`, trimmed; it is empty at the end. */
static Text take_line(Text *rest) {
    Text line = after_space(*rest);
    const char *end = memchr(line.data, '\n', line.size);
    size_t size = end ? (size_t)(end - line.data) : line.size;
    *rest = after(line, size);
    while (size > 0 && is_json_space(line.data[size - 1])) {
        size--;
    }
    return (Text){line.data, size};
}

static bool is_one_of(char byte, const char *set) {
    return byte != '\0' && strchr(set, byte);
}

static bool starts_with_one_of(Text text, const char *set) {
    return text.size > 0 && is_one_of(text.data[0], set);
}

/* Inside an array, a line that opens a value follows a bracket, a comma or a colon. If one of the
 * first lines does not, this is JSON Lines whose first line happens to start with a bracket. */
static bool lines_stand_alone(Text head) {
    Text line = take_line(&head);
    for (int pair = 0; pair < 2; pair++) {
        Text next = take_line(&head);
        if (starts_with_one_of(next, "{[") && !is_one_of(line.data[line.size - 1], "[,:")) {
            return true;
        }
        line = next;
    }
    return false;
}

static bool first_object_spans_lines(Text head) {
    /* A cut line of JSON Lines can swallow the line after it, but then fails on the third. */
    enum { LINES_THAT_PROVE_IT = 4 };
    Text rest = head;
    Text line = take_line(&rest);
    if (line.data[line.size - 1] == '}' && !starts_with_one_of(after_space(rest), ",]}")) {
        return false;
    }
    json_error_t syntax;
    json_t *value =
        json_loadb(head.data, head.size,
                   JSON_DISABLE_EOF_CHECK | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &syntax);
    size_t wanted = value ? 2 : LINES_THAT_PROVE_IT;
    json_decref(value);
    Text parsed = {head.data, MIN((size_t)syntax.position, head.size)};
    while (wanted > 0 && take_line(&parsed).size > 0) {
        wanted--;
    }
    return wanted == 0;
}

/* A cell of CSV may hold JSON too, but with its quotes doubled. */
static bool has_line_like_a_record(Text head) {
    for (Text line = take_line(&head); line.size > 0; line = take_line(&head)) {
        Text key = after_space(after(line, 1));
        if (line.data[0] == '{' && starts_with_one_of(key, "\"") &&
            !starts_with_one_of(after(key, 1), "\"")) {
            return true;
        }
    }
    return false;
}

static bool is_json_string(Text line) {
    json_t *value = json_loadb(line.data, line.size, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    bool is_string = json_is_string(value);
    json_decref(value);
    return is_string;
}

/* For a file that starts with neither a brace nor a bracket. */
static bool check_not_other_text(const char *path, Text head, Error *error) {
    Text rest = head;
    Text first = take_line(&rest);
    Text second = take_line(&rest);
    if (text_equal(second, text_of("["))) {
        return FAIL(error, "%s has a line of text before its JSON array: leave only the array",
                    path);
    }
    if (has_line_like_a_record(head)) {
        return true;
    }
    if (memchr(head.data, '\0', head.size)) {
        return FAIL(error, "%s is binary data: the input must be JSON, Parquet or Arrow", path);
    }
    if (second.size == 0) {
        return true; /* one bad line proves nothing */
    }
    /* The cures below would keep the quotes and escapes of these as text. */
    if (is_json_string(first) && is_json_string(second)) {
        return FAIL(error,
                    "%s has a quoted string on each line, but each must be a JSON object: %s", path,
                    text_starts_with(first, text_of("\"{\\\""))
                        ? "its rows were encoded twice, which jq -c fromjson FILE undoes"
                        : "jq -c '{prompt: .}' FILE makes a prompt of each string; if it is CSV, "
                          "use datasets.Dataset.from_csv(FILE).to_json('rows.jsonl')");
    }
    bool has_columns = memchr(first.data, ',', first.size) ||
                       memchr(first.data, '\t', first.size) || memchr(first.data, ';', first.size);
    if (has_columns) {
        return FAIL(error,
                    "%s looks like CSV or TSV: write it as JSON Lines with "
                    "datasets.Dataset.from_csv(FILE, sep=SEPARATOR).to_json('rows.jsonl')",
                    path);
    }
    return FAIL(error,
                "%s looks like plain text or CSV of one column, but each line must be a JSON "
                "object: jq -Rc '{prompt: .}' FILE makes a prompt of each line",
                path);
}

bool record_framing_detect(const char *path, Text head, RecordFraming *framing, Error *error) {
    for (size_t i = 0; i < COUNT_OF(foreign_formats); i++) {
        const ForeignFormat *format = &foreign_formats[i];
        if (text_starts_with(after(head, format->offset), format->magic)) {
            return FAIL(error, "%s is %s: %s", path, format->name, format->cure);
        }
    }
    Text mark = text_of(BYTE_ORDER_MARK);
    head = after_space(after(head, text_starts_with(head, mark) ? mark.size : 0));
    *framing = RECORDS_IN_LINES;
    if (starts_with_one_of(head, "[")) {
        *framing = lines_stand_alone(head) ? RECORDS_IN_LINES : RECORDS_IN_ARRAY;
        return true;
    }
    if (!starts_with_one_of(head, "{")) {
        /* An empty file would otherwise pass for JSON Lines without a record. */
        return file_kind_is_table(file_kind_of(path))
                   ? FAIL(error,
                          "%s is cut or damaged: it does not start as a Parquet or Arrow file "
                          "does; copy it again",
                          path)
                   : check_not_other_text(path, head, error);
    }
    if (memmem(head.data, head.size, "}\r{", 3)) {
        return FAIL(
            error, "%s ends its lines with a carriage return alone: convert it with tr '\\r' '\\n'",
            path);
    }
    return !first_object_spans_lines(head) ||
           FAIL(error,
                "%s spreads an object over several lines, so it is neither JSON Lines nor one "
                "array: jq -c . FILE puts each object on a line, and jq -c '.NAME[]' FILE takes "
                "the rows out of a field",
                path);
}
