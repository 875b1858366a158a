#include "progress.h"

#include <math.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/thread.h"

/* A log gets its first lines soon, and then few enough for a night's job to stay readable. */
static const double first_line_seconds = 5;
static const double longest_gap_seconds = 60;
enum { BAR_WIDTH = 20 };

static double share(const Tally *tally, TallyItem part, TallyItem whole) {
    return tally->of[whole] > 0 ? tally->of[part] / tally->of[whole] : 0;
}

static Readable count_of(const Tally *tally, TallyItem item) {
    return readable_count((int64_t)tally->of[item]);
}

static Readable rate_of(double count, double seconds) {
    return readable_count(llround(count / fmax(seconds, 1e-3)));
}

static double all_tokens(const Tally *tally) {
    return tally->of[TALLY_GIVEN_TOKENS] + tally->of[TALLY_GENERATED_TOKENS];
}

void progress_start(Progress *progress, int64_t work, int64_t parts) {
    mutex_lock(&progress->lock);
    if (progress->started == 0) {
        progress->started = clock_seconds();
        progress->next_line = first_line_seconds;
        progress->work = work;
        progress->parts = parts;
    }
    mutex_unlock(&progress->lock);
}

void progress_finish(Progress *progress) {
    mutex_lock(&progress->lock);
    progress->finished = clock_seconds();
    mutex_unlock(&progress->lock);
}

/* The most useful comes first, because a narrow terminal cuts the end off. */
static void describe(const Progress *progress, const Tally *tally, Buffer *line) {
    const Pace *pace = &progress->pace;
    buffer_printf(line, "%.0f%%, %s tokens/s", floor(100 * pace->done),
                  readable_count(llround(pace->tokens_per_second)).text);
    if (pace->seconds_left >= 0) {
        buffer_printf(line, ", %s left", readable_seconds(pace->seconds_left).text);
    }
    if (tally->of[TALLY_CUT_ROWS] > 0) {
        buffer_printf(line, ", %.0f%% cut by --max-tokens",
                      100 * share(tally, TALLY_CUT_ROWS, TALLY_GENERATED_ROWS));
    }
    if (tally->of[TALLY_REJECTS] > 0) {
        buffer_printf(line, ", %s rejected", count_of(tally, TALLY_REJECTS).text);
    }
    buffer_printf(line, ", %s row%s, %s of %s part%s", count_of(tally, TALLY_ROWS).text,
                  plural((int64_t)tally->of[TALLY_ROWS]), count_of(tally, TALLY_PARTS).text,
                  readable_count(progress->parts).text, plural(progress->parts));
}

static void show(Progress *progress, const Tally *tally) {
    double seconds = clock_seconds() - progress->started;
    double work = (double)progress->work + tally->of[TALLY_ENDING_WORK];
    double done = fmin(tally->of[TALLY_PROGRESS] / work, 1);
    progress->pace = (Pace){.has_started = true,
                            .done = done,
                            .tokens_per_second = all_tokens(tally) / fmax(seconds, 1e-3),
                            .seconds_left = done > 0 ? seconds * (1 - done) / done : -1};
    int width = log_terminal_width();
    Buffer line = {0};
    if (width > 0) {
        for (int cell = 0; cell < BAR_WIDTH; cell++) {
            buffer_printf(&line, "%s%c", cell == 0 ? "[" : "",
                          cell + 1 <= done * BAR_WIDTH ? '#' : '.');
        }
        buffer_printf(&line, "] ");
        describe(progress, tally, &line);
        buffer_truncate(&line, (size_t)width - 1);
        log_transient(line.data);
    } else if (seconds >= progress->next_line) {
        describe(progress, tally, &line);
        log_info("%s", line.data);
        progress->next_line = seconds + fmin(seconds, longest_gap_seconds);
    }
    buffer_free(&line);
}

void progress_show(Progress *progress, const Tally *tally) {
    mutex_lock(&progress->lock);
    if (progress->started > 0 && !progress->has_ended) {
        show(progress, tally);
    }
    mutex_unlock(&progress->lock);
}

Pace progress_pace(Progress *progress) {
    mutex_lock(&progress->lock);
    Pace pace = progress->pace.has_started ? progress->pace : (Pace){.seconds_left = -1};
    mutex_unlock(&progress->lock);
    return pace;
}

static void summarize_speed(const Tally *tally, double seconds) {
    Buffer line = {0};
    buffer_printf(&line, "%s tokens/s", rate_of(all_tokens(tally), seconds).text);
    if (tally->of[TALLY_GENERATED_TOKENS] > 0) {
        buffer_printf(&line, ", %s of them generated",
                      rate_of(tally->of[TALLY_GENERATED_TOKENS], seconds).text);
    }
    if (tally->of[TALLY_SHARED_TOKENS] > 0) {
        buffer_printf(&line, "; %.0f%% of the given tokens were shared prefixes",
                      100 * share(tally, TALLY_SHARED_TOKENS, TALLY_GIVEN_TOKENS));
    }
    log_info("speed: %s", line.data);
    buffer_free(&line);
}

static void summarize_batches(const Options *options, const Tally *tally) {
    if (tally->of[TALLY_DECODE_ROOM] == 0) {
        log_info("batch occupancy: %.0f%% of each step's tokens",
                 100 * share(tally, TALLY_PREFILL_TOKENS, TALLY_PREFILL_ROOM));
    } else if (tally->of[TALLY_REFILL_STEPS] > 0) {
        log_info("batch occupancy: %.1f%% of its %s slots until the input ended",
                 100 * share(tally, TALLY_FILLED_SLOTS, TALLY_SLOTS),
                 readable_count(llround(share(tally, TALLY_SLOTS, TALLY_REFILL_STEPS))).text);
    } else {
        double occupancy = share(tally, TALLY_DECODE_ROWS, TALLY_DECODE_ROOM);
        log_info("batch occupancy: %.0f%% of its rows while generating%s", 100 * occupancy,
                 occupancy < 0.5 && !options->refill
                     ? "; the static batch ran mostly empty, and --refill would keep it full"
                     : "");
    }
    if (tally->of[TALLY_GENERATED_ROWS] > 0) {
        log_info("answers: %s of %s (%.1f%%) were cut by --max-tokens or the model's length",
                 count_of(tally, TALLY_CUT_ROWS).text, count_of(tally, TALLY_GENERATED_ROWS).text,
                 100 * share(tally, TALLY_CUT_ROWS, TALLY_GENERATED_ROWS));
    }
}

static void summarize_cache(const Tally *tally) {
    if (tally->of[TALLY_GENERATED_TOKENS] == 0) {
        return;
    }
    double fullness = 100 * share(tally, TALLY_CACHE_SECONDS, TALLY_STEP_SECONDS);
    if (tally->of[TALLY_EVICTIONS] == 0 && tally->of[TALLY_HELD_BACK_SECONDS] == 0) {
        log_info("KV cache: %.0f%% full on average; no row waited for it", fullness);
        return;
    }
    if (tally->of[TALLY_EVICTIONS] == 0) {
        log_info("KV cache: %.0f%% full on average; it limited the batch for %.1f%% of the time, "
                 "but no row was evicted",
                 fullness, 100 * share(tally, TALLY_HELD_BACK_SECONDS, TALLY_STEP_SECONDS));
        return;
    }
    log_info("KV cache: %.0f%% full on average; rows waited for it %.1f%% of their time, after %s "
             "eviction%s: %s to the swap space, and %s tokens computed again",
             fullness, 100 * share(tally, TALLY_WAITING_SECONDS, TALLY_ROW_SECONDS),
             count_of(tally, TALLY_EVICTIONS).text, plural((int64_t)tally->of[TALLY_EVICTIONS]),
             count_of(tally, TALLY_SWAPS).text, count_of(tally, TALLY_REBUILT_TOKENS).text);
}

void progress_summarize(Progress *progress, const Options *options, const Tally *tally,
                        double finished) {
    mutex_lock(&progress->lock);
    progress->has_ended = true;
    mutex_unlock(&progress->lock);
    double seconds = finished - progress->started;
    log_info("wrote %s row%s with %s target%s, and %s reject%s, in %s part%s (%s)",
             count_of(tally, TALLY_ROWS).text, plural((int64_t)tally->of[TALLY_ROWS]),
             count_of(tally, TALLY_TARGETS).text, plural((int64_t)tally->of[TALLY_TARGETS]),
             count_of(tally, TALLY_REJECTS).text, plural((int64_t)tally->of[TALLY_REJECTS]),
             count_of(tally, TALLY_PARTS).text, plural((int64_t)tally->of[TALLY_PARTS]),
             readable_bytes((int64_t)tally->of[TALLY_FILE_BYTES]).text);
    log_info("time: %.3f s to start, %.3f s of work", progress->started - progress->launched,
             seconds);
    summarize_speed(tally, seconds);
    summarize_batches(options, tally);
    summarize_cache(tally);
    log_info("stored: %.2f%% of the probability mass captured, in %.1f bytes a target",
             100 * (1 - share(tally, TALLY_TAIL_MASS, TALLY_TARGETS)),
             share(tally, TALLY_FILE_BYTES, TALLY_TARGETS));
    input_notes_warn(&tally->notes);
}
