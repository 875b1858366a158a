/* llmbatch show: finds the rows to print, and the tokenizer to print them with. */
#include <inttypes.h>
#include <stdio.h>

#include "llmbatch/base/log.h"
#include "llmbatch/cli/commands.h"
#include "llmbatch/job/teacher.h"
#include "output_folder.h"
#include "show_row.h"

enum { FIRST_ROWS = 3 };

typedef struct {
    int64_t record; /* -1: any */
    int64_t row_limit, shown;
    RowStyle style;
} Search;

static Tokenizer *load_tokenizer(const Manifest *manifest, const Options *options) {
    Error error;
    const char *model =
        options->model ? options->model : json_text(json_object_get(manifest->model, "path")).data;
    char *directory = teacher_locate(model, &error);
    Tokenizer *tokenizer = directory ? tokenizer_load(directory, &error) : NULL;
    /* LLMBATCH_MODEL may well name another model than this folder's. */
    json_int_t size = json_integer_value(json_object_get(manifest->tokenizer, "size"));
    if (tokenizer && size > 0 && tokenizer_size(tokenizer) != size) {
        error_set(&error, "%s has %d tokens, and the job's had %lld", directory,
                  tokenizer_size(tokenizer), size);
        tokenizer_free(tokenizer);
        tokenizer = NULL;
    }
    if (!tokenizer) {
        log_info("tokens are shown as ids, unless --model leads to their tokenizer: %s",
                 error.message);
    }
    free(directory);
    return tokenizer;
}

static bool show_rows(PartReader *reader, Search *search, Error *error) {
    PartRow row = {0};
    bool ok = true;
    for (int64_t i = 0;
         ok && i < part_reader_counts(reader)->rows && search->shown < search->row_limit; i++) {
        json_t *details = NULL;
        int64_t record = 0;
        ok = part_reader_next_json(reader, COLUMN_ROW_JSON, &details, NULL, error) &&
             (details || FAIL(error, "rows/json has too few lines")) &&
             part_reader_read(reader, COLUMN_RECORD, i, 1, &record, error);
        if (ok && (search->record < 0 || record == search->record)) {
            printf("%s", search->shown++ > 0 ? "\n" : "");
            ok = part_reader_row(reader, i, &row, error) &&
                 show_row(reader, &row, details, &search->style, error);
        }
        json_decref(details);
    }
    free(row.tokens.items);
    return ok;
}

static void print_reject(const json_t *reject, int64_t record) {
    Buffer text = {0};
    buffer_printf(&text, "record %" PRId64 " (", record);
    append_source(&text, reject);
    buffer_printf(&text, ") is a reject: ");
    buffer_append_visible(&text, json_text(json_object_get(reject, "reason")));
    buffer_printf(&text, "\n");
    print_buffer(&text);
    buffer_free(&text);
}

static bool show_reject(PartReader *reader, const Manifest *manifest, int64_t record,
                        Error *error) {
    for (bool found = false; !found;) {
        json_t *reject = NULL;
        if (!part_reader_next_json(reader, COLUMN_REJECT_JSON, &reject, NULL, error)) {
            return false;
        }
        if (!reject && manifest->forerunners) {
            printf("record %" PRId64 " has all its rows in the folders of --after\n", record);
            return true;
        }
        if (!reject) {
            return FAIL(error, "record %" PRId64 " has neither a row nor a reject", record);
        }
        found = json_integer_value(json_object_get(reject, "record")) == record;
        if (found) {
            print_reject(reject, record);
        }
        json_decref(reject);
    }
    return true;
}

static bool show_part(const OutputFolder *folder, int64_t part, Search *search) {
    Error error;
    char *path = part_path(folder->path, part);
    PartReader *reader = part_reader_open(path, folder->manifest, part, &error);
    bool ok = reader && show_rows(reader, search, &error) &&
              (search->record < 0 || search->shown > 0 ||
               show_reject(reader, folder->manifest, search->record, &error));
    if (!ok) {
        log_error("%s: %s", path, error.message);
    }
    part_reader_close(reader);
    free(path);
    return ok;
}

static ExitCode show_first_rows(const OutputFolder *folder, const Tokenizer *tokenizer) {
    Search search = {.record = -1, .row_limit = FIRST_ROWS, .style = {tokenizer, true}};
    for (int64_t part = 0; part < folder->manifest->part_count && search.shown < FIRST_ROWS;
         part++) {
        if (folder->done[part] && !show_part(folder, part, &search)) {
            return EXIT_FAILED;
        }
    }
    if (search.shown == 0) {
        log_info("%s has no rows%s", folder->path, folder->missing_count > 0 ? " yet" : "");
    }
    return EXIT_DONE;
}

static ExitCode show_record(const OutputFolder *folder, const Tokenizer *tokenizer,
                            int64_t record) {
    const Manifest *manifest = folder->manifest;
    if (record >= manifest_record_count(manifest)) {
        log_error("there is no record %" PRId64 ": the job has %s, numbered from 0", record,
                  readable_count(manifest_record_count(manifest)).text);
        return EXIT_REFUSED;
    }
    int64_t part = 0;
    while (manifest->parts[part].record_end <= record) {
        part++;
    }
    if (!folder->done[part]) {
        log_error("record %" PRId64 " is not there yet: part %" PRId64 " is missing", record, part);
        return EXIT_FAILED;
    }
    Search search = {.record = record, .row_limit = INT64_MAX, .style = {tokenizer, false}};
    return show_part(folder, part, &search) ? EXIT_DONE : EXIT_FAILED;
}

static ExitCode show(const OutputFolder *folder, const Options *options) {
    Tokenizer *tokenizer = load_tokenizer(folder->manifest, options);
    ExitCode code = options->record < 0 ? show_first_rows(folder, tokenizer)
                                        : show_record(folder, tokenizer, options->record);
    tokenizer_free(tokenizer);
    return code;
}

ExitCode command_show(const Options *options) {
    return output_folder_run(options, show);
}
