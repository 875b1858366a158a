#include "matching.h"

#include "../input_walk_orders.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "old_rows.h"
#include "row_entry.h"

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* Of each of the five sorters. */
enum { SORTER_BYTES = 32 * MIB };

static const double notice_gap_seconds = 60;

typedef struct {
    Sorter *old, *asked;
} Sides;

typedef struct {
    const MatchOrders *orders;
    Sides all, unmatched;
    Sorter *lacking;
    MatchCounts *counts;
    TokenList positions;
    double next_notice;
    bool has_failed;
    Error *error;
} Matching;

static int compare_contents(const RowEntry *a, const RowEntry *b) {
    return a->content.high64 != b->content.high64 ? COMPARE(a->content.high64, b->content.high64)
                                                  : COMPARE(a->content.low64, b->content.low64);
}

static int compare_lineages(const RowEntry *a, const RowEntry *b) {
    int order = compare_contents(a, b);
    order = order ? order : COMPARE(a->origin, b->origin);
    return order ? order : COMPARE(a->piece, b->piece);
}

/* Of the rows that are one sample, the one that got furthest comes first. */
static int compare_entries(const void *left, const void *right) {
    const RowEntry *a = left;
    const RowEntry *b = right;
    int order = compare_lineages(a, b);
    order = order ? order : COMPARE(a->sample, b->sample);
    order = order ? order : COMPARE(b->tokens, a->tokens);
    return order ? order : COMPARE(a->folder, b->folder);
}

static int compare_lacking(const void *left, const void *right) {
    const LackingRow *a = left;
    const LackingRow *b = right;
    return a->record != b->record ? COMPARE(a->record, b->record) : COMPARE(a->sample, b->sample);
}

static Sides sides_create(const char *scratch) {
    return (Sides){sorter_create(sizeof(RowEntry), compare_entries, scratch, SORTER_BYTES),
                   sorter_create(sizeof(RowEntry), compare_entries, scratch, SORTER_BYTES)};
}

static bool sides_sort(Sides sides, Error *error) {
    return sorter_sort(sides.old, error) && sorter_sort(sides.asked, error);
}

static void sides_free(Sides *sides) {
    sorter_free(sides->old);
    sorter_free(sides->asked);
    *sides = (Sides){0};
}

static bool ask_for_scored(Matching *matching, RowEntry entry, const Example *example,
                           const ExampleRow *row) {
    matching->positions.count = 0;
    for (int32_t position = 0; position < row->length; position++) {
        if (example->is_target[row->start + position]) {
            ARRAY_PUSH(&matching->positions, position);
        }
    }
    entry.content = scored_content(example->tokens.items + row->start, (size_t)row->length,
                                   &matching->positions);
    entry.piece = row->sample;
    entry.sample = 1;
    return sorter_add(matching->all.asked, &entry, matching->error);
}

static bool ask_for_rows(Matching *matching, int64_t record, const Example *example) {
    const MatchOrders *orders = matching->orders;
    int32_t count = (int32_t)example->rows.count;
    matching->counts->asked += count;
    if (orders->count_asked) {
        orders->count_asked(orders->context, record, count);
    }
    RowEntry entry = {.origin = record, .record = record};
    if (example->task == TASK_GENERATE) {
        entry.content = prompt_content(example->tokens.items, example->tokens.count);
        entry.piece = PROMPT_PIECE;
        entry.sample = count;
        entry.tokens = (int32_t)example->generation.max_tokens;
        return sorter_add(matching->all.asked, &entry, matching->error);
    }
    bool ok = true;
    for (int32_t i = 0; ok && i < count; i++) {
        ok = ask_for_scored(matching, entry, example, &example->rows.items[i]);
    }
    return ok;
}

static bool take_record(void *context, InputPosition at, const Example *example,
                        const char *reason) {
    (void)reason;
    Matching *matching = context;
    if (clock_seconds() > matching->next_notice) {
        log_info("--after: %s records tokenised so far", readable_count(at.record).text);
        matching->next_notice = clock_seconds() + notice_gap_seconds;
    }
    LackingRow reject = {.record = at.record, .sample = LACKING_REJECT};
    matching->has_failed = example ? !ask_for_rows(matching, at.record, example)
                                   : !sorter_add(matching->lacking, &reject, matching->error);
    return !matching->has_failed;
}

static bool read_input(Matching *matching) {
    WalkOrders orders = {.options = matching->orders->options,
                         .teacher = matching->orders->teacher,
                         .date = matching->orders->date,
                         .wants_only_tokens = true,
                         .visit = take_record,
                         .context = matching};
    WalkCounts counts;
    return input_walk_run(&orders, &counts, matching->error) && !matching->has_failed;
}

/* Drops the lineage's rows before `sample`, and gives the best that is that sample, or NULL. */
static bool find_sample(Sorter *old, const RowEntry *lineage, int32_t sample,
                        const RowEntry **found, Error *error) {
    *found = NULL;
    for (const RowEntry *row; (row = sorter_first(old)) && compare_lineages(row, lineage) == 0;) {
        if (row->sample >= sample) {
            *found = row->sample == sample ? row : NULL;
            break;
        }
        if (!sorter_drop_first(old, error)) {
            return false;
        }
    }
    return true;
}

/* Lists what the first of the asked lacks, and drops it. If `is_matched`, it takes the first old
 * lineage with it. */
static bool settle_first(Matching *matching, Sides sides, bool is_matched) {
    Error *error = matching->error;
    RowEntry asked = *(const RowEntry *)sorter_first(sides.asked);
    RowEntry lineage = is_matched ? *(const RowEntry *)sorter_first(sides.old) : asked;
    bool is_prompt = asked.piece == PROMPT_PIECE;
    const RowEntry *old = NULL;
    for (int32_t sample = 0; sample < asked.sample; sample++) {
        if (is_matched && !find_sample(sides.old, &lineage, sample, &old, error)) {
            return false;
        }
        if (old && old->tokens >= asked.tokens) {
            continue;
        }
        LackingRow row = {.record = asked.record,
                          .origin = lineage.origin,
                          .replaced_record = old ? old->record : -1,
                          .replaced_folder = old ? old->folder : -1,
                          .sample = is_prompt ? sample : asked.piece};
        matching->counts->lacking++;
        matching->counts->replacing += old != NULL;
        if (!sorter_add(matching->lacking, &row, error)) {
            return false;
        }
    }
    return (!is_matched || find_sample(sides.old, &lineage, INT32_MAX, &old, error)) &&
           sorter_drop_first(sides.asked, error);
}

static bool move_first(Sorter *from, Sorter *to, Error *error) {
    return sorter_add(to, sorter_first(from), error) && sorter_drop_first(from, error);
}

/* Old rows whose content nothing asks for are dropped here, and so never written twice. */
static bool match_by_origin(Matching *matching) {
    Sides sides = matching->all;
    RowEntry last_unmatched = {0};
    for (bool ok = true; ok; pulse_beat()) {
        const RowEntry *old = sorter_first(sides.old);
        const RowEntry *asked = sorter_first(sides.asked);
        bool is_wanted = old && ((asked && compare_contents(old, asked) == 0) ||
                                 compare_contents(old, &last_unmatched) == 0);
        if (!asked && !is_wanted) {
            return true;
        }
        int order = old && asked ? compare_lineages(old, asked) : (old ? -1 : 1);
        if (order == 0) {
            ok = settle_first(matching, sides, true);
        } else if (order > 0) {
            last_unmatched = *asked;
            ok = move_first(sides.asked, matching->unmatched.asked, matching->error);
        } else {
            ok = is_wanted ? move_first(sides.old, matching->unmatched.old, matching->error)
                           : sorter_drop_first(sides.old, matching->error);
        }
    }
    return false;
}

static bool match_in_order(Matching *matching) {
    Sides sides = matching->unmatched;
    bool ok = true;
    for (const RowEntry *asked; ok && (asked = sorter_first(sides.asked)); pulse_beat()) {
        const RowEntry *old = sorter_first(sides.old);
        int order = old ? compare_contents(old, asked) : 1;
        ok = order < 0 ? sorter_drop_first(sides.old, matching->error)
                       : settle_first(matching, sides, order == 0);
    }
    return ok;
}

Sorter *matching_find_lacking(const MatchOrders *orders, MatchCounts *counts, Error *error) {
    *counts = (MatchCounts){0};
    Matching matching = {.orders = orders,
                         .all = sides_create(orders->scratch),
                         .unmatched = sides_create(orders->scratch),
                         .lacking = sorter_create(sizeof(LackingRow), compare_lacking,
                                                  orders->scratch, SORTER_BYTES),
                         .counts = counts,
                         .next_notice = clock_seconds() + notice_gap_seconds,
                         .error = error};
    bool ok = old_rows_read(orders->folders, orders->options->threads, matching.all.old, error) &&
              read_input(&matching) && sides_sort(matching.all, error) &&
              match_by_origin(&matching);
    sides_free(&matching.all);
    ok = ok && sides_sort(matching.unmatched, error) && match_in_order(&matching) &&
         sorter_sort(matching.lacking, error);
    sides_free(&matching.unmatched);
    free(matching.positions.items);
    if (!ok) {
        sorter_free(matching.lacking);
        error_add_context(error, "--after");
        return NULL;
    }
    if (counts->lacking - counts->replacing == counts->asked) {
        log_warning("--after: the old folders have none of the input's rows. Rows are matched by "
                    "their tokens, so --chat, the template and its variables must be as they were");
    }
    return matching.lacking;
}

bool matching_narrow(Example *example, const LackingRow *lacking, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (lacking[i].sample < (int64_t)i || (size_t)lacking[i].sample >= example->rows.count) {
            return false;
        }
        example->rows.items[i] = example->rows.items[lacking[i].sample];
    }
    example->rows.count = count;
    return true;
}

void match_counts_describe(const MatchCounts *counts, Buffer *line) {
    buffer_printf(line, "the old folders have %s of the input's %s row%s, and %s %s to be made",
                  readable_count(counts->asked - counts->lacking).text,
                  readable_count(counts->asked).text, plural(counts->asked),
                  readable_count(counts->lacking).text, counts->lacking == 1 ? "is" : "are");
    if (counts->replacing > 0) {
        buffer_printf(line, ", %s of them in place of rows that were cut",
                      readable_count(counts->replacing).text);
    }
}
