/* Comparisons are written so that a NaN fails them. */
#include "target_check.h"

#include <math.h>

/* How far the float32 arithmetic behind a value may be off, before it is rounded for storing. */
static const double arithmetic_error = 1e-3;

/* The entries that are in use, summed up. */
typedef struct {
    int32_t count;
    int32_t token_entry; /* the one of the token that stands at the position, or -1 */
    double rounding;     /* of a stored logprob, relative to it */
    double mass, entropy;
    double second_moment; /* of -logprob, which bounds what rounding does to the entropy */
} Entries;

/* The most that the value which was stored as `logprob` can have been. */
static double at_most(const Entries *entries, double logprob) {
    return logprob * (1 - entries->rounding) + arithmetic_error;
}

/* Leaves in `entry_of` the number, from 1, of each id's entry. */
static bool check_ids(const PartTarget *target, int32_t vocab_size, int32_t *entry_of,
                      Entries *entries, Error *error) {
    const int32_t *ids = target->ids;
    while (entries->count > 1 && ids[entries->count - 1] == -1 &&
           target->logprobs[entries->count - 1] == -INFINITY) {
        entries->count--;
    }
    for (int32_t i = 0; i < entries->count; i++) {
        if (ids[i] < 0 || ids[i] >= vocab_size) {
            return FAIL(error, "top_ids has %d, which is outside the vocabulary", ids[i]);
        }
        if (entry_of[ids[i]] > 0) {
            return FAIL(error, "top_ids has %d twice", ids[i]);
        }
        entry_of[ids[i]] = i + 1;
    }
    entries->token_entry = entry_of[target->token] - 1;
    return true;
}

static bool sum_entries(const PartTarget *target, Entries *entries, Error *error) {
    for (int32_t i = 0; i < entries->count; i++) {
        float logprob = target->logprobs[i];
        if (!(logprob <= arithmetic_error)) {
            return FAIL(error, "entry %d has the logprob %g", i, logprob);
        }
        /* Rounding keeps the order but can make ties, so the order of tied ids cannot be checked.
         */
        if (target->ids && i > 0 && logprob > target->logprobs[i - 1]) {
            return FAIL(error, "top_logprobs is not best first at entry %d", i);
        }
        double probability = expf(logprob);
        if (probability > 0) {
            entries->mass += probability;
            entries->entropy -= probability * logprob;
            entries->second_moment += probability * logprob * logprob;
        }
    }
    return true;
}

static bool check_mass(const PartTarget *target, const Entries *entries, Error *error) {
    double mass = entries->mass + exp((double)target->tail_logprob);
    return fabs(mass - 1) <= entries->rounding * entries->entropy + arithmetic_error ||
           FAIL(error, "its probabilities add up to %g", mass);
}

static bool check_logprob(const PartTarget *target, const Entries *entries, Error *error) {
    double logprob = target->logprob;
    if (!isfinite(logprob)) {
        return FAIL(error, "its logprob is %g", logprob);
    }
    if (entries->token_entry < 0) {
        return (logprob <= at_most(entries, target->logprobs[entries->count - 1]) &&
                logprob <= at_most(entries, target->tail_logprob)) ||
               FAIL(error, "its logprob is %g, too high for a token that is not in top_ids",
                    logprob);
    }
    double entry = target->logprobs[entries->token_entry];
    return fabs(entry - logprob) <= entries->rounding * fabs(logprob) + arithmetic_error ||
           FAIL(error, "its logprob is %g, but the token's entry is %g", logprob, entry);
}

/* No token of the tail beats the last entry, and the tail is at most spread evenly. */
static bool check_tail_and_entropy(const PartTarget *target, const Entries *entries,
                                   int32_t vocab_size, Error *error) {
    double least = entries->entropy;
    double most = entries->entropy;
    double tail = target->tail_logprob;
    if (tail > -INFINITY) {
        double last = at_most(entries, target->logprobs[entries->count - 1]);
        double even = tail - log(vocab_size - entries->count);
        if (!(even <= last)) {
            return FAIL(error, "its tail_logprob is %g, more than the other tokens can hold", tail);
        }
        least -= exp(tail) * last;
        most -= exp(tail) * even;
    }
    double slack = entries->rounding * (entries->entropy + entries->second_moment) +
                   arithmetic_error * (1 + most);
    return (target->entropy >= least - slack && target->entropy <= most + slack) ||
           FAIL(error, "its entropy is %g, but its probabilities give %g to %g", target->entropy,
                least, most);
}

/* The entries end where their mass first reaches the format's, or else at the K-th. */
static bool check_cut(const PartTarget *target, const Entries *entries, const TargetFormat *format,
                      Error *error) {
    double slack = entries->rounding * entries->entropy + arithmetic_error;
    double before_last = entries->mass - exp((double)target->logprobs[entries->count - 1]);
    bool is_cut = entries->count < target->entry_count;
    return ((!is_cut || (format->mass < 1 && entries->mass >= format->mass - slack)) &&
            before_last < format->mass + slack) ||
           FAIL(error, "it keeps %d entries with the mass %g, which is not what --mass %g gives",
                entries->count, entries->mass, format->mass);
}

/* A draw or a query has the logprob of its entry, or one that fits in the tail. */
static bool check_token(const PartTarget *target, const Entries *entries, const char *kind,
                        int32_t id, float logprob, const int32_t *entry_of, Error *error) {
    int32_t entry = target->ids ? entry_of[id] - 1 : id;
    double most = fminf(target->logprobs[entries->count - 1], target->tail_logprob);
    bool fits = entry >= 0 ? logprob == target->logprobs[entry]
                           : logprob * (1 + entries->rounding) <= at_most(entries, most);
    return (isfinite(logprob) && fits) ||
           FAIL(error, "the %s of %d has the logprob %g, which the entries rule out", kind, id,
                logprob);
}

static bool check_draws(const PartTarget *target, const Entries *entries,
                        const TargetFormat *format, const int32_t *entry_of, Error *error) {
    for (int32_t i = 0; i < format->draw_count; i++) {
        int32_t id = target->draw_ids[i];
        if (id < (i > 0 ? target->draw_ids[i - 1] : 0) || id >= format->vocab_size) {
            return FAIL(error, "draw_ids has %d out of order or outside the vocabulary", id);
        }
        if (!check_token(target, entries, "draw", id, target->draw_logprobs[i], entry_of, error)) {
            return false;
        }
    }
    return true;
}

static bool check_queries(const PartTarget *target, const Entries *entries,
                          const TargetFormat *format, const int32_t *entry_of, Error *error) {
    for (int32_t i = 0; i < format->query_count; i++) {
        int32_t id = target->query_ids[i];
        float logprob = target->query_logprobs[i];
        if (id == -1 && logprob == -INFINITY) {
            continue;
        }
        if (id < 0 || id >= format->vocab_size) {
            return FAIL(error,
                        "query_ids has %d, which is outside the vocabulary, with the logprob %g",
                        id, logprob);
        }
        if (!check_token(target, entries, "query", id, logprob, entry_of, error)) {
            return false;
        }
    }
    return true;
}

/* The tail's share lies between that of one token with all its mass and that of an even spread. */
static bool check_normalizer(const PartTarget *target, const Entries *entries, int32_t vocab_size,
                             double temperature, double stored, Error *error) {
    double best = -INFINITY;
    double worst = 0;
    for (int32_t i = 0; i < entries->count; i++) {
        best = fmax(best, target->logprobs[i]);
    }
    double sum = 0;
    for (int32_t i = 0; i < entries->count; i++) {
        double term = expf((float)((target->logprobs[i] - best) / temperature));
        sum += term;
        worst = term > 0 ? fmin(worst, target->logprobs[i]) : worst;
    }
    double lump = (target->tail_logprob - best) / temperature;
    double even = lump + (1 - 1 / temperature) * log(MAX(vocab_size - entries->count, 1));
    double least = best / temperature + log(sum + exp(fmin(lump, even)));
    double most = best / temperature + log(sum + exp(fmax(lump, even)));
    double slack = (arithmetic_error - entries->rounding * worst) / temperature + arithmetic_error;
    return (stored >= least - slack && stored <= most + slack) ||
           FAIL(error, "its log_normalizer at %g is %g, but its probabilities give %g to %g",
                temperature, stored, least, most);
}

bool target_check(const PartTarget *target, const TargetFormat *format, int32_t *entry_of,
                  Error *error) {
    Entries entries = {.count = target->entry_count,
                       .token_entry = target->token,
                       .rounding = format->stored_type == TYPE_FLOAT16 ? 0x1p-11 : 0x1p-23};
    bool ok = (!target->ids || check_ids(target, format->vocab_size, entry_of, &entries, error)) &&
              sum_entries(target, &entries, error) && check_mass(target, &entries, error) &&
              check_logprob(target, &entries, error) &&
              check_tail_and_entropy(target, &entries, format->vocab_size, error) &&
              check_cut(target, &entries, format, error) &&
              check_draws(target, &entries, format, entry_of, error) &&
              check_queries(target, &entries, format, entry_of, error);
    for (int32_t i = 0; ok && i < format->temperatures.count; i++) {
        ok = check_normalizer(target, &entries, format->vocab_size, format->temperatures.values[i],
                              target->log_normalizers[i], error);
    }
    for (int32_t i = 0; ok && target->ids && i < entries.count; i++) {
        entry_of[target->ids[i]] = 0;
    }
    return ok;
}
