#include "old_rows.h"

#include <stdatomic.h>

#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/base/thread_pool.h"
#include "llmbatch/store/part_reader.h"
#include "row_entry.h"

/* Each thread holds a chunk of every column that it reads. */
enum { MOST_THREADS = 16, ENTRIES_AT_ONCE = 512 };

typedef struct {
    const Forerunner *folder;
    int32_t index;
    pthread_mutex_t lock; /* guards the sorter */
    Sorter *entries;
    atomic_bool has_failed;
    Error *error;
} FolderReading;

typedef struct {
    const Manifest *manifest;
    PartReader *reader;
    Finish only_finish; /* FINISH_COUNT where each row's JSON must say */
    PartRow row;
    TokenList positions;
} PartReading;

/* A truncated row may be of either task, which only its JSON tells. */
static Finish find_only_finish(const PartCounts *counts) {
    for (Finish finish = 0; finish < FINISH_TRUNCATED; finish++) {
        if (counts->finishes[finish] == counts->rows) {
            return finish;
        }
    }
    return FINISH_COUNT;
}

static bool is_finish(const json_t *details, Finish finish) {
    return text_equal(json_text(json_member(details, "finish")), text_of(finish_name(finish)));
}

/* Of the row in hand. A truncated prompt has no room to grow, so it counts as one that stopped. */
static bool read_finish(PartReading *part, Finish *finish, Error *error) {
    *finish = part->only_finish;
    if (*finish != FINISH_COUNT) {
        return true;
    }
    json_t *details = NULL;
    bool ok = part_reader_next_json(part->reader, COLUMN_ROW_JSON, &details, NULL, error) &&
              (details || FAIL(error, "rows/json has too few lines"));
    /* Without a tokenizer no row has a text, and none that is scored has a prompt. */
    bool is_generated = json_is_object(part->manifest->tokenizer)
                            ? json_member(details, "text") != NULL
                            : part->row.prompt_length > 0;
    *finish = is_generated ? FINISH_STOP : FINISH_SCORED;
    if (is_finish(details, FINISH_LENGTH)) {
        *finish = FINISH_LENGTH;
    }
    json_decref(details);
    return ok;
}

static bool describe_scored(PartReading *part, RowEntry *entry, Error *error) {
    const PartRow *row = &part->row;
    ARRAY_RESERVE(&part->positions, (size_t)row->target_count);
    part->positions.count = (size_t)row->target_count;
    if (!part_reader_read(part->reader, COLUMN_POSITION, row->target_start, row->target_count,
                          part->positions.items, error)) {
        return false;
    }
    entry->content = scored_content(row->tokens.items, row->tokens.count, &part->positions);
    entry->piece = row->sample;
    return true;
}

static bool describe_row(PartReading *part, int64_t index, RowEntry *entry, Error *error) {
    const PartRow *row = &part->row;
    Finish finish = FINISH_COUNT;
    if (!part_reader_row(part->reader, index, &part->row, error) ||
        !read_finish(part, &finish, error)) {
        return false;
    }
    entry->origin = entry->record = row->record;
    entry->tokens = UNCUT;
    if (finish == FINISH_SCORED) {
        return describe_scored(part, entry, error);
    }
    if (row->prompt_length < 1 || (size_t)row->prompt_length >= row->tokens.count) {
        return FAIL(error, "a generated row's prompt_length is %d, of %zu tokens",
                    row->prompt_length, row->tokens.count);
    }
    entry->content = prompt_content(row->tokens.items, (size_t)row->prompt_length);
    entry->piece = PROMPT_PIECE;
    entry->sample = row->sample;
    if (finish == FINISH_LENGTH) {
        entry->tokens = (int32_t)row->tokens.count - row->prompt_length;
    }
    return !part->manifest->format.has_origins ||
           part_reader_read(part->reader, COLUMN_ORIGIN, index, 1, &entry->origin, error);
}

static bool hand_in(FolderReading *folder, const RowEntry *entries, int64_t count, Error *error) {
    bool ok = true;
    mutex_lock(&folder->lock);
    for (int64_t i = 0; ok && i < count; i++) {
        ok = sorter_add(folder->entries, &entries[i], error);
    }
    mutex_unlock(&folder->lock);
    pulse_beat();
    return ok;
}

static bool read_rows(FolderReading *folder, PartReading *part, const char *path, Error *error) {
    const PartCounts *counts = part_reader_counts(part->reader);
    part->only_finish = find_only_finish(counts);
    RowEntry entries[ENTRIES_AT_ONCE];
    for (int64_t first = 0; first < counts->rows; first += ENTRIES_AT_ONCE) {
        int64_t count = MIN(counts->rows - first, ENTRIES_AT_ONCE);
        for (int64_t i = 0; i < count; i++) {
            entries[i] = (RowEntry){.folder = folder->index};
            if (!describe_row(part, first + i, &entries[i], error)) {
                return FAIL_WITHIN(error, "%s", path);
            }
        }
        if (!hand_in(folder, entries, count, error)) {
            return false;
        }
    }
    return true;
}

static void read_part(void *context, int64_t index, int thread) {
    (void)thread;
    FolderReading *folder = context;
    if (atomic_load(&folder->has_failed)) {
        return;
    }
    Error error;
    char *path = part_path(folder->folder->path, index);
    PartReading part = {.manifest = folder->folder->manifest};
    part.reader = part_reader_open(path, part.manifest, index, &error);
    bool ok =
        part.reader ? read_rows(folder, &part, path, &error) : FAIL_WITHIN(&error, "%s", path);
    if (!ok && !atomic_exchange(&folder->has_failed, true)) {
        *folder->error = error;
    }
    part_reader_close(part.reader);
    free(part.row.tokens.items);
    free(part.positions.items);
    free(path);
    pulse_beat();
}

bool old_rows_read(const Forerunners *folders, int64_t threads, Sorter *entries, Error *error) {
    ThreadPool *pool =
        thread_pool_create((int)MIN(threads > 0 ? threads : usable_cpu_count(), MOST_THREADS));
    bool ok = true;
    for (size_t i = 0; ok && i < folders->count; i++) {
        FolderReading folder = {.folder = &folders->items[i],
                                .index = (int32_t)i,
                                .lock = PTHREAD_MUTEX_INITIALIZER,
                                .entries = entries,
                                .error = error};
        thread_pool_run(pool, folder.folder->manifest->part_count, read_part, &folder);
        ok = !atomic_load(&folder.has_failed);
    }
    thread_pool_free(pool);
    return ok;
}
