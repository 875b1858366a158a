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

static bool check_ids(const PartTarget *target, int32_t vocab_size, bool *seen, Entries *entries,
                      Error *error) {
    const int32_t *ids = target->ids;
    while (entries->count > 1 && ids[entries->count - 1] == -1 &&
           target->logprobs[entries->count - 1] == -INFINITY) {
        entries->count--;
    }
    entries->token_entry = -1;
    int32_t good = 0;
    for (; good < entries->count && ids[good] >= 0 && ids[good] < vocab_size && !seen[ids[good]];
         good++) {
        seen[ids[good]] = true;
        entries->token_entry = ids[good] == target->token ? good : entries->token_entry;
    }
    for (int32_t i = 0; i < good; i++) {
        seen[ids[i]] = false;
    }
    return good == entries->count ||
           FAIL(error, "top_ids has %d%s", ids[good],
                ids[good] >= 0 && ids[good] < vocab_size ? " twice"
                                                         : ", which is outside the vocabulary");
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

bool target_check(const PartTarget *target, const TargetFormat *format, bool *seen, Error *error) {
    Entries entries = {.count = target->entry_count,
                       .token_entry = target->token,
                       .rounding = format->stored_type == TYPE_FLOAT16 ? 0x1p-11 : 0x1p-23};
    return (!target->ids || check_ids(target, format->vocab_size, seen, &entries, error)) &&
           sum_entries(target, &entries, error) && check_mass(target, &entries, error) &&
           check_logprob(target, &entries, error) &&
           check_tail_and_entropy(target, &entries, format->vocab_size, error);
}
