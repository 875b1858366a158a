/* A row's offset holds its group and its place there, so a seek needs no count of the rows before
 * it, which Arrow's formats do not keep. */
#include "table.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <unistd.h>

#include "arrow_loader.h"
#include "field_names.h"
#include "llmbatch/base/hash.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/pulse.h"

/* Their product fits the 53 bits of a manifest's numbers. */
static const int64_t group_row_limit = (int64_t)1 << 31;
static const int64_t group_limit = (int64_t)1 << 22;

/* A skim decodes the first rows of a group, where that many have passed since it last did. */
enum { SAMPLE_ROWS = 32, ROWS_BETWEEN_SAMPLES = 8192 };

static const char *const format_names[] = {[TABLE_PARQUET] = "a Parquet file",
                                           [TABLE_ARROW_FILE] = "an Arrow file",
                                           [TABLE_ARROW_STREAM] = "an Arrow stream"};

typedef struct {
    int64_t first_line; /* 0 before the first sample */
    int64_t rows, json_bytes;
    double stored_row_bytes; /* in its group */
} Sample;

struct Table {
    const char *path;
    TableFormat format;
    ReadDepth depth;
    FieldNames names;
    int descriptor;
    const ArrowModule *arrow;
    TableFile *file;
    int64_t group_count;

    int64_t group; /* -1 before the first */
    GroupSize size;
    int64_t row, line; /* of the next record */
    uint64_t hash;
    struct stat hashed; /* the file, just before the group was hashed */
    Sample sample;
};

bool table_detect(Text head, TableFormat *format) {
    static const char *const magics[] = {[TABLE_PARQUET] = "PAR1",
                                         [TABLE_ARROW_FILE] = "ARROW1",
                                         [TABLE_ARROW_STREAM] = "\xff\xff\xff\xff"};
    for (*format = 0; *format < COUNT_OF(magics); ++*format) {
        if (text_starts_with(head, text_of(magics[*format]))) {
            return true;
        }
    }
    return false;
}

const char *table_format_name(TableFormat format) {
    return format_names[format];
}

static bool is_used(void *context, const char *column) {
    const FieldNames *names = &((const Table *)context)->names;
    for (Field field = 0; field < FIELD_COUNT; field++) {
        if (names->name[field] && !names->unread[field] &&
            strcmp(names->name[field], column) == 0) {
            return true;
        }
    }
    return false;
}

/* Once, since a dataset's files are alike and each is opened several times. */
static void note_left_out(void *context, const char *column) {
    static atomic_flag is_said = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&is_said)) {
        log_info("binary values that no field uses are not read or kept, such as those of \"%s\" "
                 "in %s",
                 column, ((const Table *)context)->path);
    }
}

/* `error` holds the cause. */
static bool refuse(const Table *table, Error *error) {
    return FAIL(error, "%s is %s that is cut, damaged or unreadable (%s): copy or write it again",
                table->path, format_names[table->format], error->message);
}

static bool open_file(Table *table, Error *error) {
    table->arrow = arrow_module_load(error);
    if (!table->arrow) {
        return FAIL(error, "%s is %s, but %s", table->path, format_names[table->format],
                    error->message);
    }
    table->descriptor = open(table->path, O_RDONLY | O_CLOEXEC);
    if (table->descriptor < 0 || fstat(table->descriptor, &table->hashed) != 0) {
        return FAIL_ERRNO(error, "cannot read %s", table->path);
    }
    TableSource source = {.format = table->format,
                          .descriptor = table->descriptor,
                          .size = table->hashed.st_size,
                          .context = table,
                          .is_used = is_used,
                          .note_left_out = note_left_out,
                          .hash_more = hash_more,
                          .beat = pulse_beat};
    table->file = table->arrow->open(&source, &table->group_count, error);
    if (!table->file) {
        return refuse(table, error);
    }
    return table->group_count <= group_limit ||
           FAIL(error, "%s has more than %s groups of rows: write it again with larger ones",
                table->path, readable_count(group_limit).text);
}

Table *table_open(const char *path, TableFormat format, Reading reading, Error *error) {
    Table *table = NEW(Table);
    *table = (Table){.path = path,
                     .format = format,
                     .depth = reading.depth,
                     .descriptor = -1,
                     .group = -1,
                     .line = 1};
    if (!field_names_init(&table->names, reading.renames, error) || !open_file(table, error)) {
        table_close(table);
        return NULL;
    }
    return table;
}

void table_close(Table *table) {
    if (!table) {
        return;
    }
    if (table->file) {
        table->arrow->close(table->file);
    }
    if (table->descriptor >= 0) {
        (void)close(table->descriptor); /* only read, so nothing can be lost */
    }
    free(table);
}

static bool hash_group(Table *table, Error *error) {
    if (fstat(table->descriptor, &table->hashed) != 0) {
        return FAIL_ERRNO(error, "cannot read %s", table->path);
    }
    return table->arrow->hash_group(table->file, &table->hash, error) || refuse(table, error);
}

bool table_confirm(Table *table, Error *error) {
    if (table->depth != READ_HASHED || table->group < 0) {
        return true;
    }
    struct stat now;
    if (fstat(table->descriptor, &now) != 0) {
        return FAIL_ERRNO(error, "cannot read %s", table->path);
    }
    if (memcmp(&now.st_ctim, &table->hashed.st_ctim, sizeof now.st_ctim) == 0) {
        return true;
    }
    uint64_t before = table->hash;
    if (now.st_size == table->hashed.st_size && !hash_group(table, error)) {
        return false;
    }
    return (now.st_size == table->hashed.st_size && table->hash == before) ||
           FAIL(error, "%s has changed while it was read", table->path);
}

static bool enter_group(Table *table, int64_t group, Error *error) {
    if (!table_confirm(table, error)) {
        return false;
    }
    table->group = group;
    table->row = 0;
    if (!table->arrow->enter_group(table->file, group, &table->size, error)) {
        return refuse(table, error);
    }
    if (table->size.rows < 0 || table->size.rows > group_row_limit) {
        error_set(error, "it has a group of %" PRId64 " rows", table->size.rows);
        return refuse(table, error);
    }
    pulse_beat();
    return table->depth == READ_TEXT || hash_group(table, error);
}

static double stored_row_bytes(const Table *table) {
    return 1 + (double)table->size.bytes / (double)table->size.rows;
}

/* Whether a skim decodes the next row. */
static bool is_sampled(Table *table) {
    Sample *sample = &table->sample;
    if (table->row == 0 &&
        (sample->first_line == 0 || table->line - sample->first_line >= ROWS_BETWEEN_SAMPLES)) {
        *sample = (Sample){.first_line = table->line, .stored_row_bytes = stored_row_bytes(table)};
    }
    return table->line - sample->first_line < SAMPLE_ROWS;
}

/* The sample says how much longer JSON is than what is stored. That is never taken for less than
 * 1, since a group may start with its shortest rows. */
static int64_t guess_row_bytes(const Table *table) {
    const Sample *sample = &table->sample;
    double growth = (double)sample->json_bytes / (double)sample->rows / sample->stored_row_bytes;
    return (int64_t)MIN(stored_row_bytes(table) * MAX(growth, 1), MAX_RECORD_BYTES);
}

static bool decode_row(Table *table, Record *record, Error *error) {
    if (!table->arrow->read_row(table->file, table->row, MAX_RECORD_BYTES, &record->json, error)) {
        error_add_context(error, "near row %" PRId64, table->line);
        return refuse(table, error);
    }
    table->sample.rows++;
    table->sample.json_bytes += (int64_t)record->json.size;
    record->too_large = record->json.size > MAX_RECORD_BYTES;
    record->json = record->too_large ? text_of("") : record->json;
    return true;
}

ReadStatus table_next(Table *table, Record *record, Error *error) {
    while (table->row == table->size.rows) {
        if (table->group + 1 == table->group_count) {
            return table_confirm(table, error) ? READ_END : READ_FAILED;
        }
        if (!enter_group(table, table->group + 1, error)) {
            return READ_FAILED;
        }
    }
    *record =
        (Record){.at = {.offset = table->group * group_row_limit + table->row, .line = table->line},
                 .json = text_of(""),
                 .is_table_row = true,
                 .group_hash = table->hash};
    if (table->depth == READ_SKIMMED && !is_sampled(table)) {
        record->guessed_bytes = guess_row_bytes(table);
    } else if (!decode_row(table, record, error)) {
        return READ_FAILED;
    }
    table->row++;
    table->line++;
    return READ_RECORD;
}

bool table_seek(Table *table, InputPosition position, Error *error) {
    REQUIRE(table->depth != READ_SKIMMED);
    int64_t group = position.offset / group_row_limit;
    int64_t row = position.offset % group_row_limit;
    bool lies_ahead = group == table->group && row >= table->row;
    if (group < table->group_count && !lies_ahead && !enter_group(table, group, error)) {
        return false;
    }
    table->row = row;
    table->line = position.line;
    return (group < table->group_count && row < table->size.rows) ||
           FAIL(error, "%s has become shorter since it was first read", table->path);
}
