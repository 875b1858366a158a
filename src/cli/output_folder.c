#include "output_folder.h"

#include <inttypes.h>
#include <stdio.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/log.h"

static bool take_stock(OutputFolder *folder, Error *error) {
    folder->done = NEW_ARRAY(bool, folder->manifest->part_count);
    bool ok = directory_has(folder->path, SUCCESS_NAME, &folder->has_success, error) &&
              folder_list_parts(folder->path, folder->manifest, folder->done, error);
    for (int64_t part = 0; part < folder->manifest->part_count; part++) {
        folder->missing_count += !folder->done[part];
    }
    return ok;
}

ExitCode output_folder_run(const Options *options, FolderCommand *command) {
    Error error;
    OutputFolder folder = {.path = options->operands.items[0]};
    folder.manifest = manifest_require(folder.path, &error);
    ExitCode code = EXIT_DONE;
    if (folder.manifest && take_stock(&folder, &error)) {
        code = command(&folder, options);
    } else {
        log_error("%s", error.message);
        code = error.system_code ? EXIT_FAILED : EXIT_REFUSED;
    }
    free(folder.done);
    manifest_free(folder.manifest);
    return code;
}

bool output_folder_count(const OutputFolder *folder, PartCounts *sum, Error *error) {
    const Manifest *manifest = folder->manifest;
    PartCounts *counts = NEW_ARRAY(PartCounts, manifest->part_count);
    bool is_complete = folder->has_success && folder->missing_count == 0;
    bool ok = folder_count_parts(folder->path, manifest, folder->done, counts, error) &&
              (!is_complete || folder_check_success(folder->path, manifest, counts, error));
    *sum = (PartCounts){0};
    for (int64_t part = 0; part < manifest->part_count; part++) {
        part_counts_add(sum, &counts[part]);
    }
    free(counts);
    return ok;
}

void append_missing(Buffer *text, const bool *done, int64_t count, int64_t limit) {
    int64_t ranges = 0;
    for (int64_t last = 0; last < count; last++) {
        if (done[last]) {
            continue;
        }
        if (ranges == limit) {
            buffer_printf(text, ",...");
            return;
        }
        int64_t first = last;
        while (last + 1 < count && !done[last + 1]) {
            last++;
        }
        buffer_printf(text, "%s%" PRId64, ranges++ > 0 ? "," : "", first);
        if (last > first) {
            buffer_printf(text, "-%" PRId64, last);
        }
    }
}

void print_buffer(Buffer *text) {
    (void)fwrite(buffer_text(text).data, 1, text->size, stdout);
    buffer_truncate(text, 0);
}
