/* A part is a draft (see draft.h) until every dataset is written and HDF5 has closed it without
 * error. That matters more here than elsewhere: HDF5 reads a chunk that was never written as zeros.
 * After the first failure nothing more is written, and the draft is never published. */
#include "llmbatch/store/part_writer.h"

#include "column_writer.h"
#include "draft.h"
#include "json_output.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"
#include "part_attributes.h"

struct PartWriter {
    const Manifest *manifest;
    char *path;
    Draft *draft;
    Hdf5File file;
    ColumnWriter *columns;
    PartCounts counts;
    int64_t asked_rows, last_record;
    Buffer line;
    bool failed;
    Error failure;
};

/* Ends each public function. A failure is none where another job has published the part. */
static bool conclude(PartWriter *writer, bool ok, Error *error) {
    writer->failed = !ok;
    return ok || path_exists(writer->path) ||
           FAIL(error, "cannot write %s: %s", writer->path, writer->failure.message);
}

static bool append(PartWriter *writer, ColumnId id, const void *items, int64_t count) {
    return !writer->failed &&
           column_writer_append(writer->columns, id, items, count, &writer->failure);
}

/* Takes over `object`. */
static bool append_line(PartWriter *writer, ColumnId id, json_t *object) {
    REQUIRE(object);
    buffer_truncate(&writer->line, 0);
    json_write_line(&writer->line, object, JSON_COMPACT);
    json_decref(object);
    return append(writer, id, writer->line.data, (int64_t)writer->line.size);
}

static bool append_row_edge(PartWriter *writer) {
    return append(writer, COLUMN_TOKEN_START, &writer->counts.tokens, 1) &&
           append(writer, COLUMN_TARGET_START, &writer->counts.targets, 1);
}

/* A copy, because the writers of other threads share the manifest. */
static json_t *input_path(const PartWriter *writer, InputPosition at) {
    const json_t *input = json_array_get(writer->manifest->inputs, (size_t)at.file);
    return json_copy(json_object_get(input, "path"));
}

PartWriter *part_writer_open(const char *folder, const Manifest *manifest, int64_t part,
                             const PartOrigin *origin, ThreadPool *pool, Error *error) {
    Draft *draft = draft_create(folder, error);
    if (!draft) {
        return NULL;
    }
    PartWriter *writer = NEW(PartWriter);
    writer->manifest = manifest;
    writer->path = part_path(folder, part);
    writer->draft = draft;
    writer->last_record = -1;
    writer->counts.skipped = manifest->parts[part].record_end - manifest->parts[part].start.record;
    writer->columns = column_writer_create(&writer->file, &manifest->format, pool);
    bool ok = hdf5_create(&writer->file, draft->descriptor, &writer->failure) &&
              part_attributes_create(&writer->file, manifest, part, origin, &writer->failure) &&
              column_writer_begin(writer->columns, &writer->failure);
    if (!conclude(writer, ok, error)) {
        part_writer_close(writer);
        return NULL;
    }
    return writer;
}

/* Two objects, each a line, become one: the first loses its end and the second its start. */
static bool append_row_line(PartWriter *writer, const StoredRow *row) {
    json_t *offset = row->token_offset ? json_integer(*row->token_offset) : NULL;
    json_t *head =
        json_pack("{sO? so sI ss ss* so* sO*}", "id", row->id, "file", input_path(writer, row->at),
                  "line", (json_int_t)row->at.line, "finish", finish_name(row->finish), "answer",
                  row->answer, "token_offset", offset, "text", row->text);
    REQUIRE(head);
    if (row->raw_text) {
        json_put(head, "raw_text", json_incref(row->raw_text));
    }
    if (row->forced_tokens > 0) {
        json_put(head, "forced_tokens", json_integer(row->forced_tokens));
    }
    Buffer *line = &writer->line;
    buffer_truncate(line, 0);
    json_write_line(line, head, JSON_COMPACT);
    json_decref(head);
    buffer_truncate(line, line->size - strlen("}\n"));
    buffer_append_text(line, text_of(","));
    Text details = row->details.size > 0 ? row->details : text_of("{\"extra\":{}}\n");
    return append(writer, COLUMN_ROW_JSON, line->data, (int64_t)line->size) &&
           append(writer, COLUMN_ROW_JSON, details.data + 1, (int64_t)details.size - 1);
}

static bool append_origin(PartWriter *writer, const LackingRow *row) {
    const int64_t replaced[] = {row->replaced_folder, row->replaced_record};
    return append(writer, COLUMN_ORIGIN, &row->origin, 1) &&
           append(writer, COLUMN_REPLACES, replaced, 1);
}

bool part_writer_add_row(PartWriter *writer, const StoredRow *row, Error *error) {
    REQUIRE(writer->manifest->format.has_origins ? row->lacking != NULL
                                                 : row->sample < row->sample_count);
    bool ok = append_row_edge(writer) && append(writer, COLUMN_RECORD, &row->at.record, 1) &&
              append(writer, COLUMN_SAMPLE, &row->sample, 1) &&
              append(writer, COLUMN_PROMPT_LENGTH, &row->prompt_length, 1) &&
              append(writer, COLUMN_TOKEN_ID, row->tokens, row->token_count) &&
              append_row_line(writer, row) &&
              (!row->lacking || append_origin(writer, row->lacking));
    writer->counts.rows++;
    if (row->at.record != writer->last_record) {
        writer->last_record = row->at.record;
        writer->asked_rows += row->sample_count;
        writer->counts.skipped--;
    }
    writer->counts.tokens += row->token_count;
    writer->counts.finishes[row->finish]++;
    return conclude(writer, ok, error);
}

bool part_writer_add_targets(PartWriter *writer, const void *packed, int64_t count, Error *error) {
    REQUIRE(writer->counts.rows > 0);
    bool ok = !writer->failed &&
              column_writer_append_targets(writer->columns, packed, count, &writer->failure);
    writer->counts.targets += count;
    return conclude(writer, ok, error);
}

bool part_writer_add_reject(PartWriter *writer, InputPosition at, const char *reason,
                            Error *error) {
    json_t *reject =
        json_pack("{sI so sI so}", "record", (json_int_t)at.record, "file", input_path(writer, at),
                  "line", (json_int_t)at.line, "reason", json_string_lossy(text_of(reason)));
    writer->counts.rejects++;
    writer->counts.skipped--;
    return conclude(writer, append_line(writer, COLUMN_REJECT_JSON, reject), error);
}

bool part_writer_publish(PartWriter *writer, int64_t *file_bytes, Error *error) {
    bool ok = append_row_edge(writer) && column_writer_finish(writer->columns, &writer->failure) &&
              part_attributes_set_counts(&writer->file, &writer->counts, writer->asked_rows,
                                         &writer->failure) &&
              hdf5_close(&writer->file, &writer->failure);
    *file_bytes = (int64_t)writer->file.io.size;
    return ok ? draft_publish(writer->draft, writer->path, error) : conclude(writer, ok, error);
}

void part_writer_close(PartWriter *writer) {
    if (!writer) {
        return;
    }
    column_writer_free(writer->columns); /* first, because its pool may still be writing */
    /* Only a file that will never be published is still open. */
    hdf5_discard(&writer->file);
    draft_discard(writer->draft);
    buffer_free(&writer->line);
    free(writer->path);
    free(writer);
}
