#include "read_ahead.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread_pool.h"

/* They only wait, so they need no core. A piece is one request to Lustre. */
enum { READERS = 8, PIECE_BYTES = 4 * MIB };
/* It is quicker to read a gap of this size than to ask again behind it. */
static const size_t bridged_bytes = 64 * KIB;

typedef struct {
    const MappedFile *file;
    size_t start, end;
} Stretch;

struct ReadAhead {
    const Checkpoint *checkpoint;
    ARRAY(Stretch) wanted;
    ARRAY(Stretch) pieces; /* that the pool is reading */
    ThreadPool *pool;      /* NULL until there is something to read */
    char *buffers[READERS];
};

bool descriptor_is_local(int descriptor) {
    const uint32_t kinds[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC,
                              OVERLAYFS_SUPER_MAGIC};
    struct statfs status;
    bool is_known = fstatfs(descriptor, &status) == 0;
    for (size_t i = 0; is_known && i < COUNT_OF(kinds); i++) {
        if ((uint32_t)status.f_type == kinds[i]) {
            return true;
        }
    }
    return false;
}

ReadAhead *read_ahead_create(const Checkpoint *checkpoint) {
    ReadAhead *ahead = NEW(ReadAhead);
    ahead->checkpoint = checkpoint;
    return ahead;
}

void read_ahead_free(ReadAhead *ahead) {
    thread_pool_finish(ahead->pool);
    thread_pool_free(ahead->pool);
    for (int i = 0; i < READERS; i++) {
        free(ahead->buffers[i]);
    }
    free(ahead->wanted.items);
    free(ahead->pieces.items);
    free(ahead);
}

void read_ahead_want(ReadAhead *ahead, Text bytes) {
    const MappedFile *file = checkpoint_file_at(ahead->checkpoint, bytes.data);
    if (file && file->descriptor >= 0) {
        size_t start = (size_t)(bytes.data - (const char *)file->memory);
        ARRAY_PUSH(&ahead->wanted, (Stretch){file, start, MIN(start + bytes.size, file->size)});
    }
}

static void cut_into_pieces(ReadAhead *ahead, Stretch stretch) {
    while (stretch.start < stretch.end) {
        Stretch piece = stretch;
        piece.end = MIN(stretch.end, (stretch.start / PIECE_BYTES + 1) * PIECE_BYTES);
        ARRAY_PUSH(&ahead->pieces, piece);
        stretch.start = piece.end;
    }
}

static int compare_places(const void *left, const void *right) {
    const Stretch *a = left;
    const Stretch *b = right;
    return a->file != b->file ? (a->file > b->file) - (a->file < b->file)
                              : (a->start > b->start) - (a->start < b->start);
}

static void plan_pieces(ReadAhead *ahead) {
    const Stretch *end = ahead->wanted.items + ahead->wanted.count;
    qsort(ahead->wanted.items, ahead->wanted.count, sizeof(Stretch), compare_places);
    for (const Stretch *next = ahead->wanted.items; next < end;) {
        Stretch joined = *next++;
        for (; next < end && next->file == joined.file && next->start <= joined.end + bridged_bytes;
             next++) {
            joined.end = MAX(joined.end, next->end);
        }
        cut_into_pieces(ahead, joined);
    }
    ahead->wanted.count = 0;
}

static void read_piece(void *context, int64_t task, int thread) {
    ReadAhead *ahead = context;
    Stretch piece = ahead->pieces.items[task];
    if (!ahead->buffers[thread]) {
        ahead->buffers[thread] = NEW_ARRAY(char, PIECE_BYTES);
    }
    if (file_read_at(piece.file->descriptor, ahead->buffers[thread], piece.end - piece.start,
                     (int64_t)piece.start)) {
        pulse_beat(); /* the caller takes pieces too while it waits */
    }
}

void read_ahead_advance(ReadAhead *ahead) {
    thread_pool_finish(ahead->pool);
    ahead->pieces.count = 0;
    if (ahead->wanted.count > 0) {
        plan_pieces(ahead);
    }
    if (ahead->pieces.count > 0) {
        ahead->pool = ahead->pool ? ahead->pool : thread_pool_create(READERS);
        thread_pool_start(ahead->pool, (int64_t)ahead->pieces.count, read_piece, ahead);
    }
}
