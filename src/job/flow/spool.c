#include "spool.h"

#include <stdatomic.h>
#include <unistd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/hash.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/store/folder.h"

static const int64_t preferred_page_bytes = 64 * KIB;

struct Spool {
    const char *folder;
    int64_t target_bytes, page_targets, budget_bytes;
    atomic_int_fast64_t memory_bytes;
    int scratch; /* set before any page that lies in it passes to another thread */
    char *read_back;
    pthread_mutex_t lock; /* of the two below */
    ARRAY(int64_t) free_offsets;
    int64_t scratch_bytes;
};

Spool *spool_create(const char *folder, int64_t target_bytes, int64_t budget_bytes) {
    Spool *spool = NEW(Spool);
    *spool = (Spool){.folder = folder,
                     .target_bytes = target_bytes,
                     .page_targets = MAX(preferred_page_bytes / target_bytes, 1),
                     .budget_bytes = budget_bytes,
                     .scratch = -1,
                     .lock = PTHREAD_MUTEX_INITIALIZER};
    spool->read_back = allocate((size_t)spool->page_targets, (size_t)target_bytes);
    return spool;
}

void spool_free(Spool *spool) {
    if (spool) {
        if (spool->scratch >= 0) {
            (void)close(spool->scratch); /* all that it held has been read back */
        }
        free(spool->free_offsets.items);
        free(spool->read_back);
        free(spool);
    }
}

static void free_memory(Spool *spool, SpoolPage *page) {
    atomic_fetch_sub(&spool->memory_bytes, page->capacity * spool->target_bytes);
    free(page->memory);
    page->memory = NULL;
}

static bool spill(Spool *spool, SpoolPage *page, Error *error) {
    if (spool->scratch < 0) {
        spool->scratch = folder_open_scratch(spool->folder, error);
        if (spool->scratch < 0) {
            return false;
        }
    }
    mutex_lock(&spool->lock);
    if (spool->free_offsets.count > 0) {
        page->offset = spool->free_offsets.items[--spool->free_offsets.count];
    } else {
        page->offset = spool->scratch_bytes;
        spool->scratch_bytes += spool->page_targets * spool->target_bytes;
    }
    mutex_unlock(&spool->lock);
    size_t size = (size_t)(page->count * spool->target_bytes);
    page->hash = hash_more(0, (Text){page->memory, size});
    if (!file_write_at(spool->scratch, page->memory, size, page->offset)) {
        return FAIL_ERRNO(error, "cannot write a scratch file in %s", spool->folder);
    }
    free_memory(spool, page);
    return true;
}

static SpoolPage *last_page(TargetLog *log) {
    return &log->pages.items[log->pages.count - 1];
}

bool spool_seal(Spool *spool, TargetLog *log, Error *error) {
    return log->pages.count == 0 || atomic_load(&spool->memory_bytes) <= spool->budget_bytes ||
           spill(spool, last_page(log), error);
}

void *spool_append(Spool *spool, TargetLog *log, int64_t most, Error *error) {
    if (log->pages.count == 0 || last_page(log)->count == last_page(log)->capacity) {
        if (!spool_seal(spool, log, error)) {
            return NULL;
        }
        REQUIRE(most > log->count);
        int64_t capacity = MIN(spool->page_targets, most - log->count);
        ARRAY_PUSH(&log->pages,
                   (SpoolPage){.memory = allocate((size_t)capacity, (size_t)spool->target_bytes),
                               .capacity = capacity});
        atomic_fetch_add(&spool->memory_bytes, capacity * spool->target_bytes);
    }
    SpoolPage *page = last_page(log);
    log->count++;
    return page->memory + page->count++ * spool->target_bytes;
}

/* NFS may accept a write and fail it later, and the scratch file is never synced to find out. */
static bool read_page(Spool *spool, const SpoolPage *page, Error *error) {
    size_t size = (size_t)(page->count * spool->target_bytes);
    if (!file_read_at(spool->scratch, spool->read_back, size, page->offset)) {
        return FAIL_ERRNO(error, "cannot read a scratch file in %s", spool->folder);
    }
    return hash_more(0, (Text){spool->read_back, size}) == page->hash ||
           FAIL(error, "a scratch file in %s lost what was written to it; check space and quota",
                spool->folder);
}

static bool give_page(Spool *spool, const SpoolPage *page, TargetSink *sink, void *context,
                      Error *error) {
    return (page->memory || read_page(spool, page, error)) &&
           sink(context, page->memory ? page->memory : spool->read_back, page->count, error);
}

bool spool_drain(Spool *spool, TargetLog *log, TargetSink *sink, void *context, Error *error) {
    bool ok = true;
    for (size_t i = 0; i < log->pages.count; i++) {
        SpoolPage *page = &log->pages.items[i];
        ok = ok && (!sink || give_page(spool, page, sink, context, error));
        if (page->memory) {
            free_memory(spool, page);
        } else {
            mutex_lock(&spool->lock);
            ARRAY_PUSH(&spool->free_offsets, page->offset);
            mutex_unlock(&spool->lock);
        }
    }
    free(log->pages.items);
    *log = (TargetLog){0};
    return ok;
}
