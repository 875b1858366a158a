#include "work_list.h"

#include "../resume/identity.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "matching.h"

typedef struct {
    const Manifest *manifest;
    int64_t part;
    int64_t *rows; /* for each part */
} AskedRows;

static void count_asked(void *context, int64_t record, int64_t rows) {
    AskedRows *asked = context;
    while (asked->part + 1 < asked->manifest->part_count &&
           record >= asked->manifest->parts[asked->part].record_end) {
        asked->part++;
    }
    asked->rows[asked->part] += rows;
}

/* The list outlives this run, so it must not be of a file that was rewritten under it. A trial may
 * take the first records of one that still grows. */
static bool check_input_unchanged(const Options *options, const Claim *claim, Error *error) {
    InputStamp *now = input_stamps_take(options);
    bool ok = true;
    for (size_t i = 0; ok && i < options->operands.count; i++) {
        bool has_grown = options->limit > 0 && now[i].size > claim->stamps[i].size;
        ok = has_grown || strcmp(now[i].text, claim->stamps[i].text) == 0 ||
             FAIL(error, "%s changed while it was read; run the command again once it is whole",
                  options->operands.items[i]);
    }
    free(now);
    return ok;
}

static bool publish(const Options *options, const Manifest *manifest, Sorter *lacking,
                    const int64_t *asked_rows, Error *error) {
    LackingWriter *writer = lacking_writer_open(options->output, manifest, error);
    bool ok = writer != NULL;
    for (const LackingRow *row; ok && (row = sorter_first(lacking)); pulse_beat()) {
        ok = lacking_writer_add(writer, row, error) && sorter_drop_first(lacking, error);
    }
    ok = ok && lacking_writer_publish(writer, asked_rows, error);
    lacking_writer_close(writer);
    return ok;
}

/* Most are meant, but a forgotten flag should show before the night's work. */
static void warn_of_other_settings(const Manifest *ours, const Forerunners *folders) {
    for (size_t i = 0; i < folders->count; i++) {
        Buffer differences = {0};
        identity_list_other_settings(ours, folders->items[i].manifest, &differences);
        if (differences.size > 0) {
            log_warning("the new rows are not made as those of %s were: %s", folders->items[i].path,
                        differences.data);
        }
        buffer_free(&differences);
    }
}

static bool make_list(const Options *options, const Teacher *teacher, const Claim *claim,
                      const Forerunners *folders, Error *error) {
    const Manifest *manifest = claim->manifest;
    warn_of_other_settings(manifest, folders);
    log_info("--after: matching the input with the rows of %zu folder%s", folders->count,
             plural((int64_t)folders->count));
    AskedRows asked = {.manifest = manifest, .rows = NEW_ARRAY(int64_t, manifest->part_count)};
    MatchOrders orders = {.options = options,
                          .teacher = teacher,
                          .folders = folders,
                          .date = claim_date(manifest),
                          .scratch = options->output,
                          .count_asked = count_asked,
                          .context = &asked};
    MatchCounts counts;
    Sorter *lacking = matching_find_lacking(&orders, &counts, error);
    bool ok = lacking && check_input_unchanged(options, claim, error) &&
              publish(options, manifest, lacking, asked.rows, error);
    if (ok) {
        Buffer line = {0};
        match_counts_describe(&counts, &line);
        log_info("--after: %s", line.data);
        buffer_free(&line);
    }
    sorter_free(lacking);
    free(asked.rows);
    return ok;
}

bool work_list_claim(const Options *options, const Teacher *teacher, Claim *claim, Error *error) {
    if (!options->after) {
        return true;
    }
    bool ok = lacking_rows_open(options->output, claim->manifest, &claim->lacking, error);
    if (!ok || claim->lacking) {
        return ok;
    }
    pulse_activity("matching the input with the folders of --after");
    Forerunners folders;
    ok = forerunners_open(options, teacher, &folders, error) &&
         make_list(options, teacher, claim, &folders, error) &&
         lacking_rows_open(options->output, claim->manifest, &claim->lacking, error);
    forerunners_free(&folders);
    return ok && (claim->lacking ||
                  FAIL(error, "the list of lacking rows in %s vanished as soon as it was written",
                       options->output));
}
