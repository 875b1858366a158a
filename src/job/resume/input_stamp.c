#include "input_stamp.h"

#include <stdio.h>
#include <sys/stat.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread_pool.h"

/* These threads wait for a file server, so their number does not depend on the CPUs. */
enum { FILES_EXAMINED_AT_ONCE = 32 };

typedef struct {
    char *const *paths;
    InputStamp *stamps;
} Stamping;

/* No user can set the last of the two times. */
static void take_stamp(void *context, int64_t file, int thread) {
    (void)thread;
    const Stamping *stamping = context;
    InputStamp *stamp = &stamping->stamps[file];
    *stamp = (InputStamp){.size = -1, .text = "unknown"};
    struct stat status;
    if (stat(stamping->paths[file], &status) == 0) {
        stamp->size = status.st_size;
        REQUIRE(snprintf(stamp->text, sizeof stamp->text, "%jd:%ju:%jd.%09ld:%jd.%09ld",
                         (intmax_t)status.st_size, (uintmax_t)status.st_ino,
                         (intmax_t)status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                         (intmax_t)status.st_ctim.tv_sec, status.st_ctim.tv_nsec) > 0);
    }
    pulse_beat();
}

static InputStamp *take_stamps(char *const *paths, int64_t count) {
    Stamping stamping = {paths, NEW_ARRAY(InputStamp, count)};
    ThreadPool *pool = thread_pool_create((int)MIN(count, FILES_EXAMINED_AT_ONCE));
    thread_pool_run(pool, count, take_stamp, &stamping);
    thread_pool_free(pool);
    return stamping.stamps;
}

InputStamp *input_stamps_take(const Options *options) {
    return take_stamps(options->operands.items, (int64_t)options->operands.count);
}

bool input_stamp_is(const InputStamp *stamp, const json_t *recorded) {
    return stamp->size >= 0 && text_equal(json_text(recorded), text_of(stamp->text));
}

bool input_stamps_check_sizes(const Options *options, const InputStamp *stamps, int64_t first_file,
                              int64_t end_file, Error *error) {
    InputStamp *now = take_stamps(options->operands.items + first_file, end_file - first_file);
    bool ok = true;
    for (int64_t file = first_file; ok && file < end_file; file++) {
        int64_t before = stamps[file].size;
        int64_t after = now[file - first_file].size;
        ok = before < 0 || after < 0 || before == after ||
             FAIL(error, "%s has %s from %s to %s bytes", options->operands.items[file],
                  after > before ? "grown" : "shrunk", readable_count(before).text,
                  readable_count(after).text);
    }
    free(now);
    return ok;
}
