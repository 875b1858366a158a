/* The file has a Section for each part, the hash of those, and then the rows. */
#include "llmbatch/store/lacking_rows.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <sys/stat.h>
#include <unistd.h>

#include "draft.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/hash.h"

enum { WRITTEN_AT_ONCE = MIB };

typedef struct {
    int64_t first, count; /* its rows in the file */
    int64_t asked;
    uint64_t hash; /* of those */
} Section;

struct LackingRows {
    char *path;
    int descriptor;
    int64_t part_count;
    Section *sections;
};

struct LackingWriter {
    const Manifest *manifest;
    char *path;
    Draft *draft;
    Section *sections;
    int64_t part, written; /* the second in bytes */
    Buffer unwritten;
};

/* A draft's name, of the kind that follows those of the bulletins. One job may have had other
 * edges in this folder before. */
static char *list_path(const char *folder, const Manifest *manifest) {
    uint64_t key = hash_more(0, text_of(manifest->job_id));
    key = hash_more(key, text_of(manifest_template_date(manifest)));
    for (int64_t part = 0; part < manifest->part_count; part++) {
        const int64_t *end = &manifest->parts[part].record_end;
        key = hash_more(key, (Text){(const char *)end, sizeof *end});
    }
    return string_format("%s/" DRAFT_PREFIX "00000003%.8s%016" PRIx64 DRAFT_SUFFIX, folder,
                         manifest->job_id, key);
}

static Text section_bytes(const Section *sections, int64_t part_count) {
    return (Text){(const char *)sections, (size_t)part_count * sizeof *sections};
}

static int64_t row_offset(int64_t part_count, int64_t row) {
    return part_count * (int64_t)sizeof(Section) + (int64_t)sizeof(uint64_t) +
           row * (int64_t)sizeof(LackingRow);
}

static uint64_t hash_row(uint64_t hash, const LackingRow *row) {
    return hash_more(hash, (Text){(const char *)row, sizeof *row});
}

static bool refuse_damaged(const LackingRows *list, Error *error) {
    return FAIL(error, "%s is damaged: remove it, and the job's command makes it again",
                list->path);
}

static bool read_sections(LackingRows *list, Error *error) {
    struct stat status;
    if (fstat(list->descriptor, &status) != 0) {
        return FAIL_ERRNO(error, "cannot examine %s", list->path);
    }
    if (status.st_size < row_offset(list->part_count, 0)) {
        return refuse_damaged(list, error);
    }
    Text bytes = section_bytes(list->sections, list->part_count);
    uint64_t hash = 0;
    if (!file_read_at(list->descriptor, list->sections, bytes.size, 0) ||
        !file_read_at(list->descriptor, &hash, sizeof hash, (int64_t)bytes.size)) {
        return FAIL_ERRNO(error, "cannot read %s", list->path);
    }
    const Section *last = &list->sections[list->part_count - 1];
    return (hash == hash_more(0, bytes) &&
            status.st_size == row_offset(list->part_count, last->first + last->count)) ||
           refuse_damaged(list, error);
}

bool lacking_rows_open(const char *folder, const Manifest *manifest, LackingRows **list,
                       Error *error) {
    LackingRows *opened = NEW(LackingRows);
    *opened = (LackingRows){.path = list_path(folder, manifest),
                            .part_count = manifest->part_count,
                            .sections = NEW_ARRAY(Section, manifest->part_count)};
    opened->descriptor = open(opened->path, O_RDONLY | O_CLOEXEC);
    bool exists = opened->descriptor >= 0;
    bool ok = exists ? read_sections(opened, error)
                     : errno == ENOENT || FAIL_ERRNO(error, "cannot open %s", opened->path);
    *list = exists && ok ? opened : NULL;
    if (!*list) {
        lacking_rows_close(opened);
    }
    return ok;
}

void lacking_rows_close(LackingRows *list) {
    if (!list) {
        return;
    }
    if (list->descriptor >= 0) {
        (void)close(list->descriptor); /* only read */
    }
    free(list->sections);
    free(list->path);
    free(list);
}

int64_t lacking_rows_work(const LackingRows *list, const Manifest *manifest, int64_t part) {
    int64_t work = part_work(&manifest->parts[part]);
    if (!list) {
        return work;
    }
    const Section *section = &list->sections[part];
    double share = fmin((double)section->count / fmax((double)section->asked, 1), 1);
    return MAX(llround(share * (double)work), 1);
}

bool lacking_rows_read(const LackingRows *list, int64_t part, LackingRowList *rows, Error *error) {
    const Section *section = &list->sections[part];
    ARRAY_RESERVE(rows, (size_t)section->count);
    rows->count = (size_t)section->count;
    if (!file_read_at(list->descriptor, rows->items, rows->count * sizeof(LackingRow),
                      row_offset(list->part_count, section->first))) {
        return FAIL_ERRNO(error, "cannot read %s", list->path);
    }
    uint64_t hash = 0;
    for (size_t i = 0; i < rows->count; i++) {
        hash = hash_row(hash, &rows->items[i]);
    }
    return hash == section->hash || refuse_damaged(list, error);
}

LackingWriter *lacking_writer_open(const char *folder, const Manifest *manifest, Error *error) {
    Draft *draft = draft_create(folder, error);
    if (!draft) {
        return NULL;
    }
    LackingWriter *writer = NEW(LackingWriter);
    *writer = (LackingWriter){.manifest = manifest,
                              .path = list_path(folder, manifest),
                              .draft = draft,
                              .sections = NEW_ARRAY(Section, manifest->part_count),
                              .written = row_offset(manifest->part_count, 0)};
    return writer;
}

void lacking_writer_close(LackingWriter *writer) {
    if (writer) {
        draft_discard(writer->draft);
        buffer_free(&writer->unwritten);
        free(writer->sections);
        free(writer->path);
        free(writer);
    }
}

static bool write_at(const LackingWriter *writer, Text bytes, int64_t offset, Error *error) {
    return file_write_at(writer->draft->descriptor, bytes.data, bytes.size, offset) ||
           FAIL_ERRNO(error, "cannot write %s", writer->path);
}

static bool flush(LackingWriter *writer, Error *error) {
    bool ok = write_at(writer, buffer_text(&writer->unwritten), writer->written, error);
    writer->written += (int64_t)writer->unwritten.size;
    buffer_truncate(&writer->unwritten, 0);
    return ok;
}

bool lacking_writer_add(LackingWriter *writer, const LackingRow *row, Error *error) {
    const Manifest *manifest = writer->manifest;
    if (row->record >= manifest_record_count(manifest)) {
        return FAIL(error, "the input has more records than when it was scanned");
    }
    while (row->record >= manifest->parts[writer->part].record_end) {
        writer->part++;
    }
    Section *section = &writer->sections[writer->part];
    section->count++;
    section->hash = hash_row(section->hash, row);
    buffer_append(&writer->unwritten, row, sizeof *row);
    return writer->unwritten.size < WRITTEN_AT_ONCE || flush(writer, error);
}

bool lacking_writer_publish(LackingWriter *writer, const int64_t *asked_rows, Error *error) {
    int64_t first = 0;
    for (int64_t part = 0; part < writer->manifest->part_count; part++) {
        writer->sections[part].first = first;
        writer->sections[part].asked = asked_rows[part];
        first += writer->sections[part].count;
    }
    Text sections = section_bytes(writer->sections, writer->manifest->part_count);
    uint64_t hash = hash_more(0, sections);
    return flush(writer, error) && write_at(writer, sections, 0, error) &&
           write_at(writer, (Text){(const char *)&hash, sizeof hash}, (int64_t)sections.size,
                    error) &&
           draft_publish(writer->draft, writer->path, error);
}
