/* One buffer serves both phases. It fills, is sorted and is written as a run; at the end the runs
 * share it for reading, and are merged through a heap. */
#include "sorter.h"

#include <unistd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/store/folder.h"

typedef struct {
    int64_t unread, end;     /* in the file's bytes */
    char *room;              /* its share of the buffer */
    const char *next, *last; /* the items there that are left, and their end */
} Run;

struct Sorter {
    size_t item_size;
    ItemOrder *order;
    const char *folder;
    char *buffer;
    size_t buffer_size, filled, room_size;
    int descriptor; /* -1 while all fits */
    int64_t file_size;
    ARRAY(Run) runs; /* once sorted, a heap of those with items left */
};

Sorter *sorter_create(size_t item_size, ItemOrder *order, const char *folder, size_t budget_bytes) {
    size_t items = MAX(budget_bytes / item_size, 1);
    Sorter *sorter = NEW(Sorter);
    *sorter = (Sorter){.item_size = item_size,
                       .order = order,
                       .folder = folder,
                       .buffer = reallocate(NULL, items, item_size),
                       .buffer_size = items * item_size,
                       .descriptor = -1};
    return sorter;
}

void sorter_free(Sorter *sorter) {
    if (!sorter) {
        return;
    }
    if (sorter->descriptor >= 0) {
        (void)close(sorter->descriptor); /* nothing in it is needed any more */
    }
    free(sorter->runs.items);
    free(sorter->buffer);
    free(sorter);
}

static void sort_buffer(Sorter *sorter) {
    qsort(sorter->buffer, sorter->filled / sorter->item_size, sorter->item_size, sorter->order);
    pulse_beat();
}

static bool write_run(Sorter *sorter, Error *error) {
    if (sorter->descriptor < 0) {
        sorter->descriptor = folder_open_scratch(sorter->folder, error);
        if (sorter->descriptor < 0) {
            return false;
        }
    }
    sort_buffer(sorter);
    if (!file_write_at(sorter->descriptor, sorter->buffer, sorter->filled, sorter->file_size)) {
        return FAIL_ERRNO(error, "cannot write a temporary file in %s", sorter->folder);
    }
    Run run = {.unread = sorter->file_size, .end = sorter->file_size + (int64_t)sorter->filled};
    ARRAY_PUSH(&sorter->runs, run);
    sorter->file_size = run.end;
    sorter->filled = 0;
    return true;
}

bool sorter_add(Sorter *sorter, const void *item, Error *error) {
    if (sorter->filled == sorter->buffer_size && !write_run(sorter, error)) {
        return false;
    }
    memcpy(sorter->buffer + sorter->filled, item, sorter->item_size);
    sorter->filled += sorter->item_size;
    return true;
}

static bool refill(const Sorter *sorter, Run *run, Error *error) {
    size_t size = MIN(sorter->room_size, (size_t)(run->end - run->unread));
    if (!file_read_at(sorter->descriptor, run->room, size, run->unread)) {
        return FAIL_ERRNO(error, "cannot read a temporary file in %s", sorter->folder);
    }
    run->unread += (int64_t)size;
    run->next = run->room;
    run->last = run->room + size;
    pulse_beat();
    return true;
}

static void sift_down(Sorter *sorter, size_t at) {
    Run *runs = sorter->runs.items;
    for (size_t child = 2 * at + 1; child < sorter->runs.count; child = 2 * at + 1) {
        if (child + 1 < sorter->runs.count &&
            sorter->order(runs[child + 1].next, runs[child].next) < 0) {
            child++;
        }
        if (sorter->order(runs[at].next, runs[child].next) <= 0) {
            return;
        }
        Run parent = runs[at];
        runs[at] = runs[child];
        runs[child] = parent;
        at = child;
    }
}

static bool begin_merge(Sorter *sorter, Error *error) {
    size_t count = sorter->runs.count;
    size_t room_items = sorter->buffer_size / sorter->item_size / count;
    if (room_items == 0) {
        room_items = 1;
        sorter->buffer = reallocate(sorter->buffer, count, sorter->item_size);
    }
    sorter->room_size = room_items * sorter->item_size;
    for (size_t i = count; i-- > 0;) {
        sorter->runs.items[i].room = sorter->buffer + i * sorter->room_size;
        if (!refill(sorter, &sorter->runs.items[i], error)) {
            return false;
        }
        sift_down(sorter, i);
    }
    return true;
}

bool sorter_sort(Sorter *sorter, Error *error) {
    if (sorter->descriptor >= 0) {
        return write_run(sorter, error) && begin_merge(sorter, error);
    }
    if (sorter->filled > 0) {
        sort_buffer(sorter);
        ARRAY_PUSH(&sorter->runs,
                   (Run){.next = sorter->buffer, .last = sorter->buffer + sorter->filled});
    }
    return true;
}

const void *sorter_first(const Sorter *sorter) {
    return sorter->runs.count > 0 ? sorter->runs.items[0].next : NULL;
}

bool sorter_drop_first(Sorter *sorter, Error *error) {
    Run *run = &sorter->runs.items[0];
    run->next += sorter->item_size;
    if (run->next == run->last && run->unread == run->end) {
        *run = sorter->runs.items[--sorter->runs.count];
    } else if (run->next == run->last && !refill(sorter, run, error)) {
        return false;
    }
    sift_down(sorter, 0);
    return true;
}
