#include "tally.h"

#include "llmbatch/base/thread.h"

void tally_add(Tally *sum, const Tally *more) {
    for (int item = 0; item < TALLY_COUNT; item++) {
        sum->of[item] += more->of[item];
    }
    input_notes_add(&sum->notes, &more->notes);
}

void tally_flush(SharedTally *shared, Tally *own) {
    mutex_lock(&shared->lock);
    tally_add(&shared->tally, own);
    mutex_unlock(&shared->lock);
    *own = (Tally){0};
}

Tally tally_read(SharedTally *shared) {
    mutex_lock(&shared->lock);
    Tally tally = shared->tally;
    mutex_unlock(&shared->lock);
    return tally;
}
