/* Rows are stored in the order in which they ended, and a chunk holds many. So that a chunk is not
 * decoded again for each, a window of the next records is read in the stored order. */
#include "stored_rows.h"

#include <inttypes.h>

#include "llmbatch/base/hash.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/store/part_reader.h"

enum { WINDOW_BYTES = 16 * MIB };
/* A skim reads the best ids of one row in so many, since they are most of the bytes. */
enum { SKIMMED_ONE_IN = 251 };

typedef struct {
    int64_t record, stored_index;
    int32_t sample;
    int64_t json_start, json_bytes, token_count, target_count;
    int64_t hashed_bytes, id_bytes; /* of the record: all before its best ids, and those */
    int64_t start;                  /* in the window, while it is there */
} Entry;

struct StoredRows {
    const char *path;
    const Manifest *manifest;
    int32_t query_count;
    ReadDepth depth;
    PartReader *part;
    ARRAY(Entry) entries; /* by record and sample */
    Buffer window;
    int64_t window_first, window_end; /* entries */
    PartRow row;
    TokenList numbers;
};

static int compare_numbers(int64_t a, int64_t b) {
    return (a > b) - (a < b);
}

static int by_record(const void *first, const void *second) {
    const Entry *a = first;
    const Entry *b = second;
    return a->record != b->record ? compare_numbers(a->record, b->record)
                                  : compare_numbers(a->sample, b->sample);
}

static int by_stored_index(const void *a, const void *b) {
    return compare_numbers((*(Entry *const *)a)->stored_index, (*(Entry *const *)b)->stored_index);
}

static bool list_rows(StoredRows *rows, Error *error) {
    int64_t json_start = 0;
    for (int64_t index = 0; index < part_reader_counts(rows->part)->rows; index++) {
        const PartRow *row = &rows->row;
        Text line;
        if (!part_reader_row(rows->part, index, &rows->row, error) ||
            !part_reader_next_line(rows->part, COLUMN_ROW_JSON, &line, error)) {
            return false;
        }
        if (line.size == 0) {
            return FAIL(error, "rows/json has no line for row %" PRId64, index);
        }
        size_t numbers = row->tokens.count + (size_t)row->target_count;
        Entry entry = {.record = row->record,
                       .stored_index = index,
                       .sample = row->sample,
                       .json_start = json_start,
                       .json_bytes = (int64_t)line.size,
                       .token_count = (int64_t)row->tokens.count,
                       .target_count = row->target_count,
                       .hashed_bytes =
                           (int64_t)(sizeof(StoredRowHead) + line.size + numbers * sizeof(int32_t)),
                       .id_bytes =
                           row->target_count * rows->query_count * (int64_t)sizeof(int32_t)};
        ARRAY_PUSH(&rows->entries, entry);
        json_start += entry.json_bytes;
        pulse_beat();
    }
    if (rows->entries.count > 1) {
        qsort(rows->entries.items, rows->entries.count, sizeof(Entry), by_record);
    }
    return true;
}

StoredRows *stored_rows_open(const char *path, const Manifest *manifest, int64_t part,
                             int32_t query_count, ReadDepth depth, Error *error) {
    StoredRows *rows = NEW(StoredRows);
    *rows = (StoredRows){.path = path,
                         .manifest = manifest,
                         .query_count = query_count,
                         .depth = depth,
                         .part = part_reader_open(path, manifest, part, error)};
    if (!rows->part || !list_rows(rows, error)) {
        error_add_context(error, "%s", path);
        stored_rows_close(rows);
        return NULL;
    }
    return rows;
}

void stored_rows_close(StoredRows *rows) {
    if (rows) {
        part_reader_close(rows->part);
        free(rows->entries.items);
        buffer_free(&rows->window);
        free(rows->row.tokens.items);
        free(rows->numbers.items);
        free(rows);
    }
}

static bool is_too_large(const Entry *entry) {
    return entry->hashed_bytes + entry->id_bytes > MAX_RECORD_BYTES;
}

static bool is_skimmed(const StoredRows *rows, const Entry *entry) {
    return rows->depth == READ_SKIMMED && (entry - rows->entries.items) % SKIMMED_ONE_IN != 0;
}

static bool has_ids(const StoredRows *rows, const Entry *entry) {
    return entry->id_bytes > 0 && !is_too_large(entry) && !is_skimmed(rows, entry);
}

static bool append_positions(StoredRows *rows, Error *error) {
    const PartRow *row = &rows->row;
    ARRAY_RESERVE(&rows->numbers, (size_t)row->target_count);
    int32_t *positions = rows->numbers.items;
    if (!part_reader_read(rows->part, COLUMN_POSITION, row->target_start, row->target_count,
                          positions, error)) {
        return false;
    }
    for (int64_t i = 0; i < row->target_count; i++) {
        if (positions[i] <= (i > 0 ? positions[i - 1] : 0) ||
            (size_t)positions[i] >= row->tokens.count) {
            return FAIL(error, "position %d is out of order or outside its row", positions[i]);
        }
    }
    buffer_append(&rows->window, positions, (size_t)row->target_count * sizeof *positions);
    return true;
}

/* Ties go to the lower id. Few tokens beat the least of the best so far, so insertion will do. */
static void find_best_ids(const PartTarget *target, int32_t count, int32_t *ids) {
    int32_t found = 0;
    for (int32_t id = 0; id < target->entry_count; id++) {
        int32_t place = found;
        for (; place > 0 && target->logprobs[id] > target->logprobs[ids[place - 1]]; place--) {
            ids[place] = ids[place - 1];
        }
        ids[place] = id;
        found = MIN(found + 1, count);
    }
    for (; found < count; found++) {
        ids[found] = NO_TOKEN;
    }
}

static bool append_best_ids(StoredRows *rows, int64_t index, Error *error) {
    const TargetFormat *format = &rows->manifest->format;
    int32_t ids[MAX_TOP_COUNT + 1];
    if (format->top_count == 0) {
        PartTarget target;
        if (!part_reader_target(rows->part, &rows->row, index, &target, error)) {
            return false;
        }
        find_best_ids(&target, rows->query_count, ids);
        pulse_beat();
    } else if (!part_reader_read(rows->part, COLUMN_TOP_IDS, rows->row.target_start + index, 1, ids,
                                 error)) {
        return false;
    }
    for (int32_t i = 0; i < rows->query_count; i++) {
        if (ids[i] < NO_TOKEN || ids[i] >= format->vocab_size) {
            return FAIL(error, "top_ids has %d, which is outside the vocabulary", ids[i]);
        }
    }
    buffer_append(&rows->window, ids, (size_t)rows->query_count * sizeof *ids);
    return true;
}

static bool append_record(StoredRows *rows, Entry *entry, Error *error) {
    const PartRow *row = &rows->row;
    if (!part_reader_row(rows->part, entry->stored_index, &rows->row, error)) {
        return false;
    }
    if ((int64_t)row->tokens.count != entry->token_count ||
        row->target_count != entry->target_count) {
        return FAIL(error, "it has changed while it was read");
    }
    StoredRowHead head = {.record = row->record,
                          .json_bytes = entry->json_bytes,
                          .sample = row->sample,
                          .prompt_length = row->prompt_length,
                          .token_count = (int32_t)row->tokens.count,
                          .target_count = (int32_t)row->target_count};
    memcpy(head.job_id, rows->manifest->job_id, sizeof head.job_id);
    entry->start = (int64_t)rows->window.size;
    buffer_append(&rows->window, &head, sizeof head);
    bool ok = (row->prompt_length >= 0 || FAIL(error, "its prompt_length is negative")) &&
              part_reader_read(rows->part, COLUMN_ROW_JSON, entry->json_start, entry->json_bytes,
                               buffer_extend(&rows->window, (size_t)entry->json_bytes), error);
    buffer_append(&rows->window, row->tokens.items, row->tokens.count * sizeof(int32_t));
    ok = ok && append_positions(rows, error);
    for (int64_t i = 0; ok && has_ids(rows, entry) && i < row->target_count; i++) {
        ok = append_best_ids(rows, i, error);
    }
    pulse_beat();
    return ok || FAIL_WITHIN(error, "row %" PRId64, entry->stored_index);
}

static bool fill_window(StoredRows *rows, int64_t first, Error *error) {
    ARRAY(Entry *) chosen = {0};
    int64_t bytes = 0;
    for (size_t i = (size_t)first; i < rows->entries.count && bytes < WINDOW_BYTES; i++) {
        Entry *entry = &rows->entries.items[i];
        ARRAY_PUSH(&chosen, entry);
        bytes += entry->hashed_bytes + (has_ids(rows, entry) ? entry->id_bytes : 0);
    }
    REQUIRE(chosen.items);
    qsort((void *)chosen.items, chosen.count, sizeof(Entry *), by_stored_index);
    buffer_truncate(&rows->window, 0);
    bool ok = true;
    for (size_t i = 0; ok && i < chosen.count; i++) {
        ok = append_record(rows, chosen.items[i], error);
    }
    rows->window_first = first;
    rows->window_end = ok ? first + (int64_t)chosen.count : first;
    free((void *)chosen.items);
    return ok || FAIL_WITHIN(error, "%s", rows->path);
}

ReadStatus stored_rows_read(StoredRows *rows, int64_t index, Record *record, Error *error) {
    if (index >= (int64_t)rows->entries.count) {
        return READ_END;
    }
    if ((index < rows->window_first || index >= rows->window_end) &&
        !fill_window(rows, index, error)) {
        return READ_FAILED;
    }
    const Entry *entry = &rows->entries.items[index];
    Text bytes = {rows->window.data + entry->start, (size_t)entry->hashed_bytes};
    *record = (Record){.json = text_of(""),
                       .too_large = is_too_large(entry),
                       .is_table_row = true,
                       .is_stored_row = true,
                       .group_hash = rows->depth == READ_TEXT ? 0 : hash_more(0, bytes)};
    bytes.size += (size_t)entry->id_bytes;
    if (is_skimmed(rows, entry)) {
        record->guessed_bytes = MIN((int64_t)bytes.size, MAX_RECORD_BYTES);
    } else if (!record->too_large) {
        record->json = bytes;
    }
    return READ_RECORD;
}
