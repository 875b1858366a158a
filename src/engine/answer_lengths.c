#include "llmbatch/engine/answer_lengths.h"

#include <math.h>

/* Of the log of the fraction of answers that go on, over one bin. Keeps that fraction above 0. */
static const double steepest_fall = 5;
enum { FEW_STOPS = 16 };

/* 2^(bin / 4) - 1 */
static double bin_start(int bin) {
    static const double fourth_roots[LENGTH_BINS_PER_OCTAVE] = {
        1, 1.189207115002721, 1.414213562373095, 1.681792830507429};
    double octave = (double)((int64_t)1 << (bin / LENGTH_BINS_PER_OCTAVE));
    return octave * fourth_roots[bin % LENGTH_BINS_PER_OCTAVE] - 1;
}

static double bin_width(int bin) {
    return bin_start(bin + 1) - bin_start(bin);
}

void answer_lengths_add(AnswerLengths *lengths, int32_t length, bool has_stopped) {
    int bin = 0;
    for (; bin_start(bin + 1) < length; bin++) {
        lengths->tokens[bin] += bin_width(bin);
    }
    lengths->tokens[bin] += length - bin_start(bin);
    lengths->stops[bin] += has_stopped;
    lengths->longest = MAX(lengths->longest, length);
}

Survival answer_lengths_survival(const AnswerLengths *lengths) {
    int last = LENGTH_BINS - 1;
    while (last > 0 && lengths->tokens[last] == 0) {
        last--;
    }
    double late_tokens = 0;
    double late_stops = 0;
    for (int bin = last;
         bin >= 0 && (bin >= last - LENGTH_BINS_PER_OCTAVE || late_stops < FEW_STOPS); bin--) {
        late_tokens += lengths->tokens[bin];
        late_stops += lengths->stops[bin];
    }
    Survival survival = {.reaching = {1}};
    for (int bin = 0; bin < LENGTH_BINS; bin++) {
        double rate = bin < last ? lengths->stops[bin] / lengths->tokens[bin]
                                 : late_stops / fmax(late_tokens, 1);
        survival.reaching[bin + 1] =
            survival.reaching[bin] * exp(-fmin(rate * bin_width(bin), steepest_fall));
    }
    return survival;
}

double survival_at(const Survival *survival, double length, int *bin) {
    while (bin_start(*bin + 1) < length) {
        ++*bin;
    }
    const double *reaching = &survival->reaching[*bin];
    double along = (length - bin_start(*bin)) / bin_width(*bin);
    return reaching[0] + along * (reaching[1] - reaching[0]);
}
