#include "llmbatch/store/part.h"

#include <inttypes.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"

#define NAME_PREFIX "part-"
#define NAME_FORMAT NAME_PREFIX "%06" PRId64 ".h5"

const char *finish_name(Finish finish) {
    static const char *const names[FINISH_COUNT] = {"stop", "length", "scored", "truncated"};
    return names[finish];
}

void part_counts_add(PartCounts *sum, const PartCounts *counts) {
    sum->parts += counts->parts;
    sum->records += counts->records;
    sum->rows += counts->rows;
    sum->tokens += counts->tokens;
    sum->targets += counts->targets;
    sum->rejects += counts->rejects;
    sum->skipped += counts->skipped;
    sum->file_bytes += counts->file_bytes;
    for (int finish = 0; finish < FINISH_COUNT; finish++) {
        sum->finishes[finish] += counts->finishes[finish];
    }
}

char *part_path(const char *folder, int64_t part) {
    char *name = string_format(NAME_FORMAT, part);
    char *path = path_join(folder, name);
    free(name);
    return path;
}

int64_t part_from_name(const char *name) {
    if (!text_starts_with(text_of(name), text_of(NAME_PREFIX))) {
        return -1;
    }
    int64_t part = strtoll(name + strlen(NAME_PREFIX), NULL, 10);
    char *proper = string_format(NAME_FORMAT, part);
    bool is_part = part >= 0 && strcmp(name, proper) == 0;
    free(proper);
    return is_part ? part : -1;
}
