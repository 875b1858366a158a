#include "snapshots.h"

#include <string.h>

#include "llmbatch/base/error.h"
#include "llmbatch/base/memory.h"

/* The first waves of this step in which a snapshot may be read, and written. */
typedef struct {
    int32_t readable, writable;
} Turns;

struct Snapshots {
    CacheBlocks *pool; /* whose NO_BLOCK is NO_SNAPSHOT */
    int32_t count;
    Turns *turns; /* by snapshot; that of NO_SNAPSHOT stays 0 */
    int32_t waves;
};

Snapshots *snapshots_create(int32_t count) {
    Snapshots *snapshots = NEW(Snapshots);
    *snapshots = (Snapshots){.pool = cache_blocks_create(count + 1, count, (Slabs){0}),
                             .count = count,
                             .turns = NEW_ARRAY(Turns, count + 1)};
    return snapshots;
}

void snapshots_free(Snapshots *snapshots) {
    cache_blocks_free(snapshots->pool);
    free(snapshots->turns);
    free(snapshots);
}

bool snapshots_have(Snapshots *snapshots, PrefixName name) {
    return cache_blocks_has(snapshots->pool, name);
}

int32_t snapshots_share(Snapshots *snapshots, PrefixName name) {
    return cache_blocks_share(snapshots->pool, name);
}

bool snapshots_have_spare(const Snapshots *snapshots) {
    return cache_blocks_available(snapshots->pool) > 0;
}

int32_t snapshots_take(Snapshots *snapshots, PrefixName name) {
    int32_t snapshot = cache_blocks_take(snapshots->pool);
    cache_blocks_publish(snapshots->pool, snapshot, name);
    return snapshot;
}

void snapshots_release(Snapshots *snapshots, int32_t snapshot) {
    if (snapshot != NO_SNAPSHOT) {
        cache_blocks_release(snapshots->pool, snapshot);
    }
}

bool snapshots_have_wave(const Snapshots *snapshots) {
    return snapshots->waves < MAX_WAVES;
}

int32_t snapshots_place(Snapshots *snapshots, int32_t read, int32_t written) {
    Turns *source = &snapshots->turns[read];
    Turns *destination = &snapshots->turns[written];
    int32_t wave = MAX(source->readable, destination->writable);
    REQUIRE(wave < MAX_WAVES);
    int32_t next = wave + 1;
    if (read != NO_SNAPSHOT) {
        source->writable = MAX(source->writable, next);
    }
    if (written != NO_SNAPSHOT) {
        *destination = (Turns){next, next};
    }
    snapshots->waves = MAX(snapshots->waves, next);
    return wave;
}

void snapshots_end_step(Snapshots *snapshots) {
    memset(snapshots->turns, 0, (size_t)(snapshots->count + 1) * sizeof *snapshots->turns);
    snapshots->waves = 0;
}
