#include "llmbatch/input/records.h"

#include <inttypes.h>

#include "framing.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/input/stored_row.h"
#include "stream.h"
#include "table.h"

/* The first piece of a file is also all that its framing is told from. */
enum { PIECE = 256 * KIB };

/* What an array's text must hold next. */
typedef enum { WANT_OPENING, WANT_ELEMENT, WANT_SEPARATOR, WANT_NOTHING } ArrayState;

struct RecordReader {
    char *const *paths;
    int64_t path_count;
    int64_t record, file, line; /* at the cursor */
    Reading reading;

    /* A file has one of these three. */
    StoredRows *stored;
    Table *table;
    InputStream *stream;
    RecordFraming framing;
    ArrayState state;

    Buffer window;
    int64_t window_offset; /* of its first byte, in the file */
    size_t start;          /* of the record being cut: a refill drops what is before it */
    size_t cursor;
    bool too_large; /* the record being cut has lost its start */
};

RecordReader *record_reader_open(char *const *paths, size_t count, Error *error) {
    for (size_t i = 0; i < count; i++) {
        if (!input_stream_check(paths[i], error)) {
            return NULL;
        }
        pulse_beat();
    }
    RecordReader *reader = NEW(RecordReader);
    reader->paths = paths;
    reader->path_count = (int64_t)count;
    return reader;
}

RecordReader *record_reader_set(RecordReader *reader, Reading reading) {
    if (reader) {
        reader->reading = reading;
    }
    return reader;
}

static void close_file(RecordReader *reader) {
    if (reader->stored) {
        reader->reading.stored->close(reader->stored);
        reader->stored = NULL;
    }
    table_close(reader->table);
    reader->table = NULL;
    input_stream_close(reader->stream);
    reader->stream = NULL;
}

void record_reader_close(RecordReader *reader) {
    if (reader) {
        close_file(reader);
        buffer_free(&reader->window);
        free(reader);
    }
}

static void empty_window(RecordReader *reader, int64_t offset) {
    buffer_truncate(&reader->window, 0);
    reader->window_offset = offset;
    reader->start = reader->cursor = 0;
}

static bool open_file(RecordReader *reader, Error *error) {
    if (reader->stream || reader->table || reader->stored) {
        return true;
    }
    const char *path = reader->paths[reader->file];
    empty_window(reader, 0);
    reader->line = 1;
    reader->state = WANT_OPENING;
    const StoredRowSource *source = reader->reading.stored;
    if (source && !source->open(source, path, reader->reading.depth, &reader->stored, error)) {
        return false;
    }
    if (reader->stored) {
        return true;
    }
    reader->stream = input_stream_open(path, error);
    if (!reader->stream || !input_stream_read(reader->stream, &reader->window, PIECE, error)) {
        return false;
    }
    TableFormat format = TABLE_PARQUET;
    if (!table_detect(buffer_text(&reader->window), &format)) {
        return record_framing_detect(path, buffer_text(&reader->window), &reader->framing, error);
    }
    if (input_stream_is_archive(reader->stream)) {
        return FAIL(error, "%s is %s in an archive: unpack it", path, table_format_name(format));
    }
    close_file(reader);
    reader->table = table_open(path, format, reader->reading, error);
    return reader->table != NULL;
}

/* Has at least `count` bytes stand at the cursor, unless the file ends first. */
static bool look_ahead(RecordReader *reader, size_t count, Error *error) {
    Buffer *window = &reader->window;
    if (reader->cursor + count <= window->size) {
        return true;
    }
    if (reader->cursor - reader->start > MAX_RECORD_BYTES) {
        reader->too_large = true;
    }
    size_t dropped = reader->too_large ? reader->cursor : reader->start;
    if (dropped > 0) {
        memmove(window->data, window->data + dropped, window->size - dropped);
        buffer_truncate(window, window->size - dropped);
    }
    reader->window_offset += (int64_t)dropped;
    reader->cursor -= dropped;
    reader->start = 0;
    return input_stream_read(reader->stream, window, PIECE, error);
}

static Text ahead(const RecordReader *reader) {
    return (Text){reader->window.data + reader->cursor, reader->window.size - reader->cursor};
}

/* Byte order marks count as space, since files that were joined have one each. */
static bool skip_space(RecordReader *reader, Error *error) {
    const Text mark = text_of(BYTE_ORDER_MARK);
    for (;;) {
        reader->start = reader->cursor;
        if (!look_ahead(reader, mark.size, error)) {
            return false;
        }
        Text rest = ahead(reader);
        if (is_json_space(rest.data[0])) {
            reader->line += rest.data[0] == '\n';
            reader->cursor++;
        } else if (text_starts_with(rest, mark)) {
            reader->cursor += mark.size;
        } else {
            return true;
        }
    }
}

static bool pass_line(RecordReader *reader, Error *error) {
    for (Text rest = ahead(reader); rest.size > 0; rest = ahead(reader)) {
        const char *end = memchr(rest.data, '\n', rest.size);
        reader->cursor += end ? (size_t)(end - rest.data) : rest.size;
        if (end) {
            break;
        }
        if (!look_ahead(reader, 1, error)) {
            return false;
        }
    }
    return true;
}

static bool refuse_array(const RecordReader *reader, int64_t line, const char *fault,
                         Error *error) {
    return FAIL(error, "%s, line %" PRId64 ": the JSON array is cut or corrupt: %s",
                reader->paths[reader->file], line, fault);
}

/* The bytes that matter to finding an element's end. A NUL follows the window. */
static const bool matters_in_string[256] = {[0] = true, ['\n'] = true, ['"'] = true, ['\\'] = true};
static const bool matters_outside[256] = {[0] = true,   ['\n'] = true, ['"'] = true, ['['] = true,
                                          [']'] = true, ['{'] = true,  ['}'] = true};

static char find_byte(RecordReader *reader, const bool *matters) {
    const char *byte = reader->window.data + reader->cursor;
    while (!matters[(uint8_t)*byte]) {
        byte++;
    }
    reader->cursor = (size_t)(byte - reader->window.data);
    return *byte;
}

/* Passes the object, list or string at the cursor. */
static bool pass_enclosed(RecordReader *reader, Error *error) {
    const int64_t first_line = reader->line;
    int64_t depth = 0;
    bool in_string = false;
    do {
        char byte = find_byte(reader, in_string ? matters_in_string : matters_outside);
        if (byte == '\0' && ahead(reader).size > 0) {
            return refuse_array(reader, reader->line, "it holds a NUL byte", error);
        }
        if (byte == '\n' && in_string) {
            return refuse_array(reader, reader->line, "a string lacks its closing quote", error);
        }
        size_t step = byte == '\0' ? 0 : 1 + (size_t)(byte == '\\');
        size_t needed = MAX(step, 1);
        if (!look_ahead(reader, needed, error)) {
            return false;
        }
        if (ahead(reader).size < needed) {
            return refuse_array(reader, first_line,
                                "the file ends inside the element that starts here", error);
        }
        reader->cursor += step;
        reader->line += byte == '\n';
        in_string ^= byte == '"';
        depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    } while (depth > 0 || in_string);
    return true;
}

static bool is_part_of_word(char byte) {
    return byte != '\0' && !is_json_space(byte) && !strchr(",[]{}\"", byte);
}

static bool pass_element(RecordReader *reader, Error *error) {
    reader->state = WANT_SEPARATOR;
    char first = ahead(reader).data[0];
    if (first == '{' || first == '[' || first == '"') {
        return pass_enclosed(reader, error);
    }
    if (!is_part_of_word(first)) {
        return refuse_array(reader, reader->line, "an element is missing", error);
    }
    while (is_part_of_word(ahead(reader).data[0])) { /* such as null: a reject, not a fault */
        reader->cursor++;
        if (!look_ahead(reader, 1, error)) {
            return false;
        }
    }
    return true;
}

/* Passes an array's punctuation, up to its next element or to the end of the file. */
static bool find_element(RecordReader *reader, Error *error) {
    while (skip_space(reader, error)) {
        Text rest = ahead(reader);
        if (rest.size == 0) {
            return reader->state == WANT_NOTHING ||
                   refuse_array(reader, reader->line, "the file ends before the closing ]", error);
        }
        if (reader->state == WANT_NOTHING) {
            return refuse_array(reader, reader->line, "more text follows the closing ]", error);
        }
        if (rest.data[0] == ']') {
            reader->state = WANT_NOTHING;
        } else if (reader->state == WANT_ELEMENT) {
            return true;
        } else if (reader->state == WANT_OPENING || rest.data[0] == ',') {
            reader->state = WANT_ELEMENT;
        } else {
            return refuse_array(reader, reader->line, "a comma must follow an element", error);
        }
        reader->cursor++;
    }
    return false;
}

static ReadStatus next_in_text(RecordReader *reader, Record *record, Error *error) {
    bool in_array = reader->framing == RECORDS_IN_ARRAY;
    reader->too_large = false;
    if (!(in_array ? find_element(reader, error) : skip_space(reader, error))) {
        return READ_FAILED;
    }
    if (ahead(reader).size == 0) {
        return READ_END;
    }
    *record = (Record){
        .at = {.offset = reader->window_offset + (int64_t)reader->start, .line = reader->line}};
    if (!(in_array ? pass_element(reader, error) : pass_line(reader, error))) {
        return READ_FAILED;
    }
    Text json = {reader->window.data + reader->start, reader->cursor - reader->start};
    record->too_large = reader->too_large || json.size > MAX_RECORD_BYTES;
    while (json.size > 0 && is_json_space(json.data[json.size - 1])) {
        json.size--;
    }
    record->json = record->too_large ? text_of("") : json;
    return READ_RECORD;
}

static ReadStatus next_in_file(RecordReader *reader, Record *record, Error *error) {
    if (!reader->stored) {
        return reader->table ? table_next(reader->table, record, error)
                             : next_in_text(reader, record, error);
    }
    const InputPosition at = {.offset = reader->line - 1, .line = reader->line};
    reader->line++;
    ReadStatus status = reader->reading.stored->read(reader->stored, at.offset, record, error);
    record->at = at;
    return status;
}

ReadStatus record_reader_next(RecordReader *reader, Record *record, Error *error) {
    for (; reader->file < reader->path_count; reader->file++) {
        ReadStatus status =
            open_file(reader, error) ? next_in_file(reader, record, error) : READ_FAILED;
        if (status == READ_RECORD) {
            record->at.record = reader->record++;
            record->at.file = reader->file;
        } else {
            close_file(reader);
        }
        if (status != READ_END) {
            return status;
        }
    }
    return READ_END;
}

static bool move_cursor(RecordReader *reader, int64_t offset, Error *error) {
    int64_t in_window = offset - reader->window_offset;
    if (in_window >= 0 && in_window <= (int64_t)reader->window.size) {
        reader->cursor = (size_t)in_window;
        return true;
    }
    empty_window(reader, offset);
    return input_stream_seek(reader->stream, offset, error);
}

/* A stored row is found by its line alone. */
static bool seek_in_file(RecordReader *reader, InputPosition position, Error *error) {
    if (reader->stored) {
        return position.line > 0 || FAIL(error, "record %" PRId64 " has no line", position.record);
    }
    return reader->table ? table_seek(reader->table, position, error)
                         : move_cursor(reader, position.offset, error);
}

bool record_reader_seek(RecordReader *reader, InputPosition position, Error *error) {
    if (position.file < 0 || position.file >= reader->path_count || position.offset < 0) {
        return FAIL(error, "record %" PRId64 " lies outside the inputs", position.record);
    }
    if (position.file != reader->file) {
        close_file(reader);
        reader->file = position.file;
    }
    if (!open_file(reader, error) || !seek_in_file(reader, position, error)) {
        close_file(reader);
        return false;
    }
    reader->record = position.record;
    reader->line = position.line;
    reader->state = position.offset == 0 ? WANT_OPENING : WANT_ELEMENT;
    return true;
}

bool record_reader_confirm(RecordReader *reader, Error *error) {
    return !reader->table || table_confirm(reader->table, error);
}
