/* llmbatch status: how far a job is, from the parts' attributes and the jobs' bulletins. */
#include <inttypes.h>

#include "job_watch.h"
#include "llmbatch/base/log.h"
#include "llmbatch/cli/commands.h"
#include "llmbatch/store/part_reader.h"
#include "output_folder.h"

enum { RANGES_SHOWN = 20, LONG_ROWS_SHOWN = 5 };

typedef struct {
    const OutputFolder *folder;
    PartCounts counts;
    bool complete;
    bool *share_done;
    int64_t share_count; /* of those that have a part */
    Buffer resubmit;     /* for sbatch --array */
    JobWatch jobs;
    LongRowList long_rows; /* of missing parts */
} Status;

static void find_unfinished_shards(Status *status) {
    const OutputFolder *folder = status->folder;
    const Manifest *manifest = folder->manifest;
    status->share_count = MIN(manifest->share_count, manifest->part_count);
    status->share_done = duplicate(folder->done, (size_t)status->share_count * sizeof(bool));
    for (int64_t part = 0; part < manifest->part_count; part++) {
        status->share_done[part % manifest->share_count] &= folder->done[part];
    }
    /* In the numbering of the array that began the job, if one did. */
    int64_t step = MAX(manifest->task_step, 1);
    int64_t task_count = manifest->first_task + status->share_count * step;
    bool *task_done = memset(NEW_ARRAY(bool, task_count), true, (size_t)task_count * sizeof(bool));
    for (int64_t share = 0; share < status->share_count; share++) {
        task_done[manifest->first_task + share * step] = status->share_done[share];
    }
    append_missing(&status->resubmit, task_done, task_count, INT64_MAX);
    free(task_done);
}

static bool find_long_rows(Status *status, Error *error) {
    const OutputFolder *folder = status->folder;
    LongRowList all = {0};
    bool ok =
        folder->missing_count == 0 || long_rows_read(folder->path, folder->manifest, &all, error);
    for (size_t i = 0; i < all.count; i++) {
        if (!folder->done[all.items[i].part]) {
            ARRAY_PUSH(&status->long_rows, all.items[i]);
        }
    }
    free(all.items);
    return ok;
}

static json_t *list_long_rows(const Status *status) {
    json_t *rows = json_array();
    for (size_t i = 0; i < status->long_rows.count; i++) {
        const LongRow *row = &status->long_rows.items[i];
        json_t *input = json_array_get(status->folder->manifest->inputs, (size_t)row->file);
        json_push(rows, json_pack("{sI sO sI sI sI}", "part", (json_int_t)row->part, "file",
                                  json_object_get(input, "path"), "line", (json_int_t)row->line,
                                  "tokens", (json_int_t)row->tokens, "cache_tokens",
                                  (json_int_t)row->cache_tokens));
    }
    return rows;
}

static void describe_long_rows(const Status *status, Buffer *text) {
    int64_t longest = 0;
    for (size_t i = 0; i < status->long_rows.count; i++) {
        const LongRow *row = &status->long_rows.items[i];
        longest = MAX(longest, row->tokens);
        if (i < LONG_ROWS_SHOWN) {
            buffer_printf(text, "%-9s part %" PRId64 ", for ", i == 0 ? "left out" : "", row->part);
            long_row_describe(status->folder->manifest, row, text);
            buffer_printf(text, "\n");
        }
    }
    if (longest > 0) {
        int64_t count = (int64_t)status->long_rows.count;
        buffer_printf(
            text,
            "          %s part%s in all: run the job again with cache for %s tokens, as by "
            "a larger --tp\n",
            readable_count(count).text, plural(count), readable_count(longest).text);
    }
}

static json_t *list_missing(const bool *done, int64_t count) {
    json_t *missing = json_array();
    for (int64_t i = 0; i < count; i++) {
        if (!done[i]) {
            json_push(missing, json_integer(i));
        }
    }
    return missing;
}

static void describe_as_json(const Status *status, Buffer *text) {
    const Manifest *manifest = status->folder->manifest;
    const PartCounts *counts = &status->counts;
    json_t *finishes = json_object();
    for (Finish finish = 0; finish < FINISH_COUNT; finish++) {
        json_put(finishes, finish_name(finish), json_integer(counts->finishes[finish]));
    }
    json_t *root = json_object();
    json_put(root, "job_id", json_string(manifest->job_id));
    json_put(root, "complete", json_boolean(status->complete));
    json_put(root, "parts", json_integer(manifest->part_count));
    json_put(root, "parts_done", json_integer(counts->parts));
    json_put(root, "missing_parts", list_missing(status->folder->done, manifest->part_count));
    json_put(root, "shard_count", json_integer(manifest->share_count));
    json_put(root, "missing_shards", list_missing(status->share_done, status->share_count));
    json_put(root, "resubmit", json_string(buffer_text(&status->resubmit).data));
    json_put(root, "records", json_integer(manifest_record_count(manifest)));
    json_put(root, "records_done", json_integer(counts->records));
    json_put(root, "after",
             manifest->forerunners ? json_incref(manifest->forerunners) : json_array());
    json_put(root, "skipped_records", json_integer(counts->skipped));
    json_put(root, "rows", json_integer(counts->rows));
    json_put(root, "tokens", json_integer(counts->tokens));
    json_put(root, "targets", json_integer(counts->targets));
    json_put(root, "rejects", json_integer(counts->rejects));
    json_put(root, "finish", finishes);
    json_put(root, "bytes", json_integer(counts->file_bytes));
    json_put(root, "left_out", list_long_rows(status));
    job_watch_describe_as_json(&status->jobs, root);
    json_write(text, root, 0);
    buffer_printf(text, "\n");
    json_decref(root);
}

static void describe_progress(const Status *status, Buffer *text) {
    const OutputFolder *folder = status->folder;
    const Manifest *manifest = folder->manifest;
    const char *state = status->complete ? "complete" : "unfinished";
    if (!status->complete && folder->missing_count == 0) {
        state = "unfinished: only " SUCCESS_NAME " is missing; the job's command writes it";
    }
    buffer_printf(text, "state     %s\n", state);
    if (folder->missing_count > 0) {
        job_watch_describe(&status->jobs, text);
    }
    buffer_printf(text, "model     ");
    buffer_append_visible(text, json_text(json_object_get(manifest->model, "path")));
    buffer_printf(text, "%s",
                  json_member(manifest->model, "adapter") ? " with a LoRA adapter" : "");
    buffer_printf(text, "%s\nstarted   %s\nparts     %s of %s\n",
                  json_is_true(json_object_get(manifest->model, "dummy")) ? " (dummy weights)" : "",
                  manifest->date, readable_count(status->counts.parts).text,
                  readable_count(manifest->part_count).text);
    if (folder->missing_count > 0) {
        buffer_printf(text, "missing   ");
        append_missing(text, folder->done, manifest->part_count, RANGES_SHOWN);
        buffer_printf(text, "\n");
    }
    if (folder->missing_count > 0 && manifest->task_step > 0) {
        buffer_printf(text, "resubmit  --array=%s with --shard array\n", status->resubmit.data);
    } else if (folder->missing_count > 0 && manifest->share_count > 1) {
        buffer_printf(text, "resubmit  --array=%s with --shard $SLURM_ARRAY_TASK_ID/%d\n",
                      status->resubmit.data, manifest->share_count);
    }
}

static void describe_forerunners(const Status *status, Buffer *text) {
    const json_t *folders = status->folder->manifest->forerunners;
    for (size_t i = 0; i < json_array_size(folders); i++) {
        buffer_printf(text, "%-9s ", i == 0 ? "after" : "");
        buffer_append_visible(text, json_text(json_member(json_array_get(folders, i), "path")));
        buffer_printf(text, "\n");
    }
    if (folders) {
        buffer_printf(text, "skipped   %s record%s that lacked no row\n",
                      readable_count(status->counts.skipped).text, plural(status->counts.skipped));
    }
}

static void describe_counts(const Status *status, Buffer *text) {
    const PartCounts *counts = &status->counts;
    buffer_printf(text, "records   %s of %s\nrejects   %s%s\nrows      %s\n",
                  readable_count(counts->records).text,
                  readable_count(manifest_record_count(status->folder->manifest)).text,
                  readable_count(counts->rejects).text,
                  counts->rejects > 0 ? " (--rejects lists them)" : "",
                  readable_count(counts->rows).text);
    const char *label = "finish";
    for (Finish finish = 0; finish < FINISH_COUNT; finish++) {
        int64_t rows = counts->finishes[finish];
        if (rows > 0) {
            buffer_printf(text, "%-9s %s %s (%.1f%%)\n", label, readable_count(rows).text,
                          finish_name(finish), 100.0 * (double)rows / (double)counts->rows);
            label = "";
        }
    }
    buffer_printf(text, "tokens    %s\ntargets   %s\nsize      %s",
                  readable_count(counts->tokens).text, readable_count(counts->targets).text,
                  readable_bytes(counts->file_bytes).text);
    if (counts->targets > 0) {
        buffer_printf(text, " (%.0f bytes a target)",
                      (double)counts->file_bytes / (double)counts->targets);
    }
    buffer_printf(text, "\n");
}

static bool print_status(const OutputFolder *folder, bool as_json, Error *error) {
    Status status = {.folder = folder,
                     .complete = folder->has_success && folder->missing_count == 0};
    Buffer text = {0};
    bool ok = output_folder_count(folder, &status.counts, error) &&
              find_long_rows(&status, error) && job_watch(folder, &status.jobs, error);
    find_unfinished_shards(&status);
    if (ok && as_json) {
        describe_as_json(&status, &text);
    } else if (ok) {
        describe_progress(&status, &text);
        describe_long_rows(&status, &text);
        describe_forerunners(&status, &text);
        describe_counts(&status, &text);
    }
    print_buffer(&text);
    buffer_free(&text);
    job_watch_free(&status.jobs);
    free(status.long_rows.items);
    buffer_free(&status.resubmit);
    free(status.share_done);
    return ok;
}

static bool print_rejects_of_part(PartReader *reader, Error *error) {
    Buffer text = {0};
    bool ok = true;
    for (int64_t i = 0; ok && i < part_reader_counts(reader)->rejects; i++) {
        json_t *reject = NULL;
        Text line;
        ok = part_reader_next_json(reader, COLUMN_REJECT_JSON, &reject, &line, error) &&
             (reject || FAIL(error, "rejects/json has too few lines"));
        if (ok) {
            /* What a stored line still needs escaped becomes \uXXXX, so it stays JSON. */
            buffer_append_visible(&text, (Text){line.data, line.size - 1});
            buffer_printf(&text, "\n");
            print_buffer(&text);
        }
        json_decref(reject);
    }
    buffer_free(&text);
    return ok;
}

static bool print_rejects(const OutputFolder *folder, Error *error) {
    bool ok = true;
    for (int64_t part = 0; ok && part < folder->manifest->part_count; part++) {
        if (folder->done[part]) {
            char *path = part_path(folder->path, part);
            PartReader *reader = part_reader_open(path, folder->manifest, part, error);
            ok = (reader && print_rejects_of_part(reader, error)) || FAIL_WITHIN(error, "%s", path);
            part_reader_close(reader);
            free(path);
        }
    }
    return ok;
}

static ExitCode report(const OutputFolder *folder, const Options *options) {
    Error error;
    if (options->rejects ? print_rejects(folder, &error)
                         : print_status(folder, options->json, &error)) {
        return EXIT_DONE;
    }
    log_error("%s. `llmbatch verify` lists every faulty part", error.message);
    return EXIT_FAILED;
}

ExitCode command_status(const Options *options) {
    return output_folder_run(options, report);
}
