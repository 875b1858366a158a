#include "file_kind.h"

#include "llmbatch/base/buffer.h"

static const struct {
    const char *ending;
    FileKind kind;
} kinds[] = {{".json", FILE_JSON},       {".jsonl", FILE_JSON_LINES}, {".ndjson", FILE_JSON_LINES},
             {".parquet", FILE_PARQUET}, {".parq", FILE_PARQUET},     {".pq", FILE_PARQUET},
             {".arrow", FILE_ARROW},     {".arrows", FILE_ARROW},     {".feather", FILE_ARROW},
             {".ipc", FILE_ARROW}};
static const char *const unread[] = {".csv", ".tsv", ".xlsx", ".avro", ".orc"};
static const char *const archives[] = {".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip"};
static const char *const unfinished[] = {".tmp", ".part", ".partial", ".incomplete", ".crdownload"};

static bool drop_ending(Text *name, const char *ending) {
    size_t size = strlen(ending);
    bool has_it =
        name->size > size && strncasecmp(name->data + name->size - size, ending, size) == 0;
    name->size -= has_it ? size : 0;
    return has_it;
}

static bool drop_any_ending(Text *name, const char *const *endings, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (drop_ending(name, endings[i])) {
            return true;
        }
    }
    return false;
}

FileKind file_kind_of(const char *path) {
    Text name = text_of(path);
    bool is_unfinished = drop_any_ending(&name, unfinished, COUNT_OF(unfinished));
    (void)drop_any_ending(&name, archives, COUNT_OF(archives));
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (drop_ending(&name, kinds[i].ending)) {
            return is_unfinished ? FILE_UNFINISHED : kinds[i].kind;
        }
    }
    return drop_any_ending(&name, unread, COUNT_OF(unread)) ? FILE_UNREAD : FILE_OTHER;
}
