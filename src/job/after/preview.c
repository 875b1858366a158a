/* The input as a job would see it, less what the folders of --after have. */
#include <stdio.h>

#include "../input_walk_orders.h"
#include "matching.h"

typedef struct {
    Sorter *lacking;
    LackingRowList own; /* of the record in hand */
} Preview;

static bool narrow(void *context, InputPosition at, Example *example, Error *error) {
    Preview *preview = context;
    preview->own.count = 0;
    for (const LackingRow *row;
         (row = sorter_first(preview->lacking)) && row->record <= at.record;) {
        if (row->record == at.record) {
            ARRAY_PUSH(&preview->own, *row);
        }
        if (!sorter_drop_first(preview->lacking, error)) {
            return false;
        }
    }
    return matching_narrow(example, preview->own.items, preview->own.count) ||
           FAIL(error, "the input changed while it was read");
}

/* These commands may not have made the output folder, or be allowed to. */
static const char *scratch_folder(void) {
    const char *given = getenv("TMPDIR");
    return given && *given ? given : P_tmpdir;
}

static bool walk_lacking(const WalkOrders *orders, const Forerunners *folders, WalkCounts *counts,
                         Error *error) {
    MatchOrders match = {.options = orders->options,
                         .teacher = orders->teacher,
                         .folders = folders,
                         .date = forerunners_date(folders),
                         .scratch = scratch_folder()};
    MatchCounts matched;
    Preview preview = {.lacking = matching_find_lacking(&match, &matched, error)};
    WalkOrders narrowed = *orders;
    narrowed.date = match.date;
    narrowed.narrow = narrow;
    narrowed.narrow_context = &preview;
    bool ok = preview.lacking && input_walk_run(&narrowed, counts, error);
    counts->matched = matched;
    sorter_free(preview.lacking);
    free(preview.own.items);
    return ok;
}

bool input_walk(const Options *options, const Teacher *teacher, RecordVisitor *visit, void *context,
                WalkCounts *counts, Error *error) {
    WalkOrders orders = {.options = options,
                         .teacher = teacher,
                         .date = time(NULL),
                         .visit = visit,
                         .context = context};
    if (!options->after) {
        return input_walk_run(&orders, counts, error);
    }
    Forerunners folders;
    bool ok = forerunners_open(options, teacher, &folders, error) &&
              walk_lacking(&orders, &folders, counts, error);
    forerunners_free(&folders);
    return ok;
}
