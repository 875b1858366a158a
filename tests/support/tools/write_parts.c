/* write_parts FOLDER THREADS MANIFEST ROWS TARGETS
 *
 * Writes an output folder from given values. ROWS has a JSON line for each row or reject, in record
 * order; TARGETS has the rows' packed targets. */
#include <stdio.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/store/folder.h"
#include "llmbatch/store/part_writer.h"
#include "llmbatch/store/row_details.h"

static int64_t number(const json_t *row, const char *key) {
    return json_integer_value(json_object_get(row, key));
}

static bool write_row(PartWriter *writer, const json_t *row, Error *error) {
    InputPosition at = {.record = number(row, "record"), .line = number(row, "record") + 1};
    if (json_member(row, "reason")) {
        return part_writer_add_reject(writer, at, json_text(json_member(row, "reason")).data,
                                      error);
    }
    const json_t *ids = json_member(row, "tokens");
    int32_t *tokens = NEW_ARRAY(int32_t, json_array_size(ids));
    for (size_t i = 0; i < json_array_size(ids); i++) {
        tokens[i] = (int32_t)json_integer_value(json_array_get(ids, i));
    }
    Example example = {.messages = json_incref(json_member(row, "messages")),
                       .extra = json_incref(json_member(row, "extra"))};
    Buffer details = {0};
    row_details_take(&example, &details);
    StoredRow stored = {.at = at,
                        .sample = (int32_t)number(row, "sample"),
                        .sample_count = (int32_t)number(row, "sample_count"),
                        .prompt_length = (int32_t)number(row, "prompt_length"),
                        .tokens = tokens,
                        .token_count = (int64_t)json_array_size(ids),
                        .finish = (Finish)number(row, "finish"),
                        .id = json_member(row, "id"),
                        .text = json_member(row, "text"),
                        .details = buffer_text(&details)};
    bool ok = part_writer_add_row(writer, &stored, error);
    buffer_free(&details);
    free(tokens);
    return ok;
}

static json_t *next_row(FILE *rows) {
    return json_loadf(rows, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL);
}

static bool write_parts(const char *folder, const Manifest *manifest, ThreadPool *pool, FILE *rows,
                        const char *targets, Error *error) {
    json_t *row = next_row(rows);
    bool ok = true;
    for (int64_t part = 0; ok && part < manifest->part_count; part++) {
        PartWriter *writer =
            part_writer_open(folder, manifest, part, &(PartOrigin){"cpu", 2}, pool, error);
        ok = writer != NULL;
        while (ok && row && number(row, "record") < manifest->parts[part].record_end) {
            int64_t count = number(row, "target_count");
            ok = write_row(writer, row, error) &&
                 (count == 0 || part_writer_add_targets(writer, targets, count, error));
            targets += count * packed_target_size(&manifest->format);
            json_decref(row);
            row = next_row(rows);
        }
        int64_t bytes = 0;
        ok = ok && part_writer_publish(writer, &bytes, error);
        part_writer_close(writer);
    }
    json_decref(row);
    return ok;
}

int main(int argument_count, char **arguments) {
    REQUIRE(argument_count == 6);
    const char *folder = arguments[1];
    ThreadPool *pool = thread_pool_create((int)strtol(arguments[2], NULL, 10));
    FILE *rows = fopen(arguments[4], "r");
    REQUIRE(rows);
    Error error;
    Buffer text = {0};
    Buffer targets = {0};
    Manifest *manifest =
        file_read(arguments[3], &text, &error) ? manifest_parse(buffer_text(&text), &error) : NULL;
    bool complete = false;
    if (!manifest || !file_read(arguments[5], &targets, &error) ||
        !manifest_publish(folder, manifest, &error) ||
        !write_parts(folder, manifest, pool, rows, targets.data, &error) ||
        !folder_finish(folder, manifest, &complete, &error)) {
        die("%s", error.message);
    }
    REQUIRE(complete && fclose(rows) == 0);
    manifest_free(manifest);
    buffer_free(&targets);
    buffer_free(&text);
    thread_pool_free(pool);
    return EXIT_DONE;
}
