/* Copies of a row's recurrent state at the edge of a block, so that later rows with that prefix can
 * start there. They are few, and the one least recently used makes way. Belongs to one thread.
 *
 * A span writes or reads one in place of its row's own slab, so nothing is copied. A snapshot may
 * be written, read and written again within a step; the spans' waves keep those in order. */
#ifndef LLMBATCH_ENGINE_SNAPSHOTS_H
#define LLMBATCH_ENGINE_SNAPSHOTS_H

#include "cache_blocks.h"

/* They are numbered from 1. */
enum { NO_SNAPSHOT = 0 };

typedef struct Snapshots Snapshots;

Snapshots *snapshots_create(int32_t count);
void snapshots_free(Snapshots *snapshots);

bool snapshots_have(Snapshots *snapshots, PrefixName name);

/* Holds and returns the one of that name, or returns NO_SNAPSHOT. */
int32_t snapshots_share(Snapshots *snapshots, PrefixName name);

/* Whether there is one that no row holds. */
bool snapshots_have_spare(const Snapshots *snapshots);

/* Holds and returns a spare one that a span of this step will write, and that has the name from now
 * on. */
int32_t snapshots_take(Snapshots *snapshots, PrefixName name);

void snapshots_release(Snapshots *snapshots, int32_t snapshot); /* accepts NO_SNAPSHOT */

/* Whether the step has a wave left for any span. */
bool snapshots_have_wave(const Snapshots *snapshots);

/* The first wave in which the step's latest span, which reads one and writes the other, meets no
 * earlier span. Either may be NO_SNAPSHOT. */
int32_t snapshots_place(Snapshots *snapshots, int32_t read, int32_t written);

void snapshots_end_step(Snapshots *snapshots);

#endif
