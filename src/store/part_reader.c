#include "llmbatch/store/part_reader.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <unistd.h>

#include "column_reader.h"
#include "part_attributes.h"

typedef struct {
    bool is_open;
    ColumnReader reader;
    int64_t next_byte, lines_read; /* for JSON Lines */
} Source;

struct PartReader {
    const Manifest *manifest;
    int descriptor;
    Hdf5File file;
    ChunkCodec codec;
    PartAttributes attributes;
    Source sources[COLUMN_COUNT];
    Buffer line;
    /* The last target's arrays. */
    int32_t ids[MAX_TOP_COUNT], draw_ids[MAX_DRAW_COUNT];
    float *stored, *logprobs;
    float draw_logprobs[MAX_DRAW_COUNT], log_normalizers[MAX_TEMPERATURES];
    int32_t query_ids[MAX_QUERY_COUNT];
    float query_logprobs[MAX_QUERY_COUNT];
};

PartReader *part_reader_open(const char *path, const Manifest *manifest, int64_t part,
                             Error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        error_set_errno(error, "cannot open it");
        return NULL;
    }
    PartReader *reader = NEW(PartReader);
    reader->manifest = manifest;
    reader->descriptor = descriptor;
    const DriverFile *io = &reader->file.io;
    bool ok = (hdf5_open(&reader->file, descriptor, error) ||
               FAIL_WITHIN(error, "cannot read it as HDF5")) &&
              (io->size == io->allocated || FAIL(error, "it has bytes past its end")) &&
              part_attributes_read(&reader->file, manifest, part, &reader->attributes, error);
    if (!ok) {
        part_reader_close(reader);
        return NULL;
    }
    return reader;
}

void part_reader_close(PartReader *reader) {
    if (!reader) {
        return;
    }
    hdf5_discard(&reader->file);
    (void)close(reader->descriptor); /* only read */
    for (ColumnId id = 0; id < COLUMN_COUNT; id++) {
        column_reader_clear(&reader->sources[id].reader);
    }
    chunk_codec_clear(&reader->codec);
    buffer_free(&reader->line);
    free(reader->stored);
    free(reader->logprobs);
    free(reader);
}

const PartCounts *part_reader_counts(const PartReader *reader) {
    return &reader->attributes.counts;
}

const char *part_reader_job_id(const PartReader *reader) {
    return reader->attributes.job_id;
}

int64_t part_reader_asked_rows(const PartReader *reader) {
    return reader->attributes.asked_rows;
}

bool part_reader_origin(PartReader *reader, StoredOrigin *origin, Error *error) {
    return part_attributes_read_origin(&reader->file, origin, error);
}

/* Opens the column at its first use. */
static ColumnReader *open_column(PartReader *reader, ColumnId id, Error *error) {
    Source *source = &reader->sources[id];
    ColumnReader *opened = &source->reader;
    if (source->is_open) {
        return opened;
    }
    Column column = column_describe(id, &reader->manifest->format);
    REQUIRE(column.present);
    if (!column_reader_open(opened, &reader->file, &reader->codec, column, error)) {
        return NULL;
    }
    const int64_t lengths[] = {[PER_ROW] = reader->attributes.counts.rows,
                               [PER_ROW_EDGE] = reader->attributes.counts.rows + 1,
                               [PER_TOKEN] = reader->attributes.counts.tokens,
                               [PER_TARGET] = reader->attributes.counts.targets,
                               [PER_BYTE] = opened->length};
    source->is_open = opened->length == lengths[column.axis] ||
                      FAIL(error, "%s: its length is %" PRId64 ", not %" PRId64, column.name,
                           opened->length, lengths[column.axis]);
    return source->is_open ? opened : NULL;
}

typedef struct {
    const TargetFormat *format;
    Error *error;
} MemberCheck;

/* Ends HDF5's walk at a member that is neither a column nor the group of one. */
static herr_t stop_at_stranger(hid_t root, const char *name, const H5L_info_t *link,
                               void *context) {
    (void)root;
    const MemberCheck *check = context;
    for (ColumnId id = 0; link->type == H5L_TYPE_HARD && id < COLUMN_COUNT; id++) {
        Column column = column_describe(id, check->format);
        Text group = {column.name, strcspn(column.name, "/")};
        if (column.present &&
            (strcmp(name, column.name) == 0 || text_equal(text_of(name), group))) {
            return H5_ITER_CONT;
        }
    }
    error_set(check->error, "%s does not belong in a part of this job", name);
    return H5_ITER_STOP;
}

bool part_reader_check_schema(PartReader *reader, Error *error) {
    MemberCheck check = {&reader->manifest->format, error};
    hdf5_enter();
    bool ok = H5Lvisit(reader->file.id, H5_INDEX_NAME, H5_ITER_INC, stop_at_stranger, &check) == 0;
    ok = hdf5_leave(&reader->file, ok, error);
    for (ColumnId id = 0; ok && id < COLUMN_COUNT; id++) {
        ok = !column_describe(id, check.format).present || open_column(reader, id, error);
    }
    return ok;
}

bool part_reader_read(PartReader *reader, ColumnId id, int64_t first, int64_t count, void *items,
                      Error *error) {
    ColumnReader *column = open_column(reader, id, error);
    if (!column) {
        return false;
    }
    REQUIRE(first >= 0 && count >= 0 && count <= column->length - first);
    size_t item_size = column_item_size(&column->column);
    for (size_t done = 0, size = (size_t)count * item_size; done < size;) {
        Text view;
        if (!column_reader_view(column, first + (int64_t)(done / item_size), &view, error)) {
            return false;
        }
        size_t taken = MIN(view.size, size - done);
        memcpy((char *)items + done, view.data, taken);
        done += taken;
    }
    return true;
}

/* Leaves the line empty at the end of the column. */
static bool read_line(PartReader *reader, Source *source, Error *error) {
    ColumnReader *column = &source->reader;
    buffer_truncate(&reader->line, 0);
    for (const char *end = NULL; !end;) {
        if (source->next_byte == column->length) {
            return reader->line.size == 0 ||
                   FAIL(error, "%s: its last line has no end", column->column.name);
        }
        Text view;
        if (!column_reader_view(column, source->next_byte, &view, error)) {
            return false;
        }
        end = memchr(view.data, '\n', view.size);
        size_t taken = end ? (size_t)(end + 1 - view.data) : view.size;
        buffer_append(&reader->line, view.data, taken);
        source->next_byte += (int64_t)taken;
    }
    source->lines_read++;
    return true;
}

bool part_reader_next_line(PartReader *reader, ColumnId id, Text *line, Error *error) {
    bool ok = open_column(reader, id, error) && read_line(reader, &reader->sources[id], error);
    *line = buffer_text(&reader->line);
    return ok;
}

bool part_reader_next_json(PartReader *reader, ColumnId id, json_t **object, Text *line,
                           Error *error) {
    *object = NULL;
    Source *source = &reader->sources[id];
    Text text;
    if (!part_reader_next_line(reader, id, &text, error)) {
        return false;
    }
    if (line) {
        *line = text;
    }
    if (text.size == 0) {
        return true;
    }
    json_error_t syntax;
    *object = json_loadb(text.data, text.size, JSON_ALLOW_NUL, &syntax);
    return *object || FAIL(error, "%s, line %" PRId64 ": not valid JSON: %s",
                           source->reader.column.name, source->lines_read, syntax.text);
}

/* The row's share [range[0], range[1]) of `total` tokens or targets. */
static bool read_range(PartReader *reader, ColumnId id, int64_t row, int64_t total,
                       int64_t range[2], Error *error) {
    return part_reader_read(reader, id, row, 2, range, error) &&
           ((range[0] >= 0 && range[0] <= range[1] && range[1] <= total &&
             range[1] - range[0] <= INT32_MAX) ||
            FAIL(error, "%s gives it %" PRId64 " to %" PRId64 " of %" PRId64,
                 reader->sources[id].reader.column.name, range[0], range[1], total));
}

static bool read_tokens(PartReader *reader, int64_t count, PartRow *row, Error *error) {
    ARRAY_RESERVE(&row->tokens, (size_t)count);
    row->tokens.count = (size_t)count;
    if (!part_reader_read(reader, COLUMN_TOKEN_ID, row->token_start, count, row->tokens.items,
                          error)) {
        return false;
    }
    for (size_t i = 0; i < row->tokens.count; i++) {
        int32_t id = row->tokens.items[i];
        if (id < 0 || id >= reader->manifest->format.vocab_size) {
            return FAIL(error, "token %zu is %d, which is outside the vocabulary", i, id);
        }
    }
    return count > 0 || FAIL(error, "it has no tokens");
}

bool part_reader_row(PartReader *reader, int64_t index, PartRow *row, Error *error) {
    int64_t tokens[2] = {0};
    int64_t targets[2] = {0};
    bool ok =
        part_reader_read(reader, COLUMN_RECORD, index, 1, &row->record, error) &&
        part_reader_read(reader, COLUMN_SAMPLE, index, 1, &row->sample, error) &&
        part_reader_read(reader, COLUMN_PROMPT_LENGTH, index, 1, &row->prompt_length, error) &&
        read_range(reader, COLUMN_TOKEN_START, index, reader->attributes.counts.tokens, tokens,
                   error) &&
        read_range(reader, COLUMN_TARGET_START, index, reader->attributes.counts.targets, targets,
                   error);
    if (ok) {
        row->token_start = tokens[0];
        row->target_start = targets[0];
        row->target_count = targets[1] - targets[0];
        ok = read_tokens(reader, tokens[1] - tokens[0], row, error);
    }
    return ok || FAIL_WITHIN(error, "row %" PRId64, index);
}

static bool read_logprobs(PartReader *reader, ColumnId id, int64_t index, float *logprobs,
                          Error *error) {
    const TargetFormat *format = &reader->manifest->format;
    if (!part_reader_read(reader, id, index, 1, reader->stored, error)) {
        return false;
    }
    int64_t count = column_describe(id, format).width;
    numbers_to_float(logprobs, reader->stored, format->stored_type, (size_t)count);
    return true;
}

static bool read_entries(PartReader *reader, int64_t index, PartTarget *target, Error *error) {
    const TargetFormat *format = &reader->manifest->format;
    target->entry_count = (int32_t)logprobs_per_target(format);
    if (!reader->logprobs) {
        reader->stored = NEW_ARRAY(
            float, MAX(target->entry_count, MAX(format->draw_count, format->query_count)));
        reader->logprobs = NEW_ARRAY(float, target->entry_count);
    }
    target->logprobs = reader->logprobs;
    target->ids = format->top_count > 0 ? reader->ids : NULL;
    target->tail_logprob = -INFINITY;
    if (!target->ids) {
        return read_logprobs(reader, COLUMN_LOGPROBS, index, reader->logprobs, error);
    }
    return read_logprobs(reader, COLUMN_TOP_LOGPROBS, index, reader->logprobs, error) &&
           part_reader_read(reader, COLUMN_TOP_IDS, index, 1, reader->ids, error) &&
           part_reader_read(reader, COLUMN_TAIL_LOGPROB, index, 1, &target->tail_logprob, error);
}

static bool read_optional(PartReader *reader, int64_t index, PartTarget *target, Error *error) {
    const TargetFormat *format = &reader->manifest->format;
    target->draw_ids = reader->draw_ids;
    target->draw_logprobs = reader->draw_logprobs;
    target->log_normalizers = reader->log_normalizers;
    target->query_ids = reader->query_ids;
    target->query_logprobs = reader->query_logprobs;
    return (format->query_count == 0 ||
            (part_reader_read(reader, COLUMN_QUERY_IDS, index, 1, reader->query_ids, error) &&
             read_logprobs(reader, COLUMN_QUERY_LOGPROBS, index, reader->query_logprobs, error))) &&
           (format->draw_count == 0 ||
            (part_reader_read(reader, COLUMN_DRAW_IDS, index, 1, reader->draw_ids, error) &&
             read_logprobs(reader, COLUMN_DRAW_LOGPROBS, index, reader->draw_logprobs, error))) &&
           (format->temperatures.count == 0 ||
            part_reader_read(reader, COLUMN_LOG_NORMALIZER, index, 1, reader->log_normalizers,
                             error));
}

bool part_reader_target(PartReader *reader, const PartRow *row, int64_t index, PartTarget *target,
                        Error *error) {
    int64_t at = row->target_start + index;
    if (!part_reader_read(reader, COLUMN_POSITION, at, 1, &target->position, error)) {
        return false;
    }
    if (target->position < 1 || (size_t)target->position >= row->tokens.count) {
        return FAIL(error, "position %d is not among its row's 1 to %zu", target->position,
                    row->tokens.count - 1);
    }
    target->token = row->tokens.items[target->position];
    return part_reader_read(reader, COLUMN_LOGPROB, at, 1, &target->logprob, error) &&
           part_reader_read(reader, COLUMN_ENTROPY, at, 1, &target->entropy, error) &&
           read_entries(reader, at, target, error) && read_optional(reader, at, target, error);
}
