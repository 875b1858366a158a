/* What jobs tell `llmbatch status` through their folder: that they are alive, and why a part is
 * missing. No result depends on a bulletin, so none is synced, and one that makes no sense is
 * passed over. Bulletins are named like temporary files: no reader takes them for output, and they
 * go when the folder is completed or overwritten. */
#ifndef LLMBATCH_STORE_BULLETIN_H
#define LLMBATCH_STORE_BULLETIN_H

#include "llmbatch/base/memory.h"
#include "llmbatch/store/manifest.h"

enum { LONGEST_HEARTBEAT_INTERVAL = 10 };

/* A running job rewrites it at every `interval`. Each share has one, which a job takes over from
 * the one before. Hosts' clocks differ, so only a change shows that its writer lives. */
typedef struct {
    int32_t share, share_count;
    char host[72], slurm_job[32]; /* the second may be empty */
    int32_t process;
    int64_t beat;    /* counts the writes */
    double interval; /* seconds */
    char time[21];   /* by the writer's clock, in the form of the manifest's date */
    bool is_working; /* else it is starting, and the rest is 0 */
    double progress; /* of what the run set out to do, from 0 to 1 */
    double tokens_per_second;
    double seconds_left; /* negative: not known yet */
} Heartbeat;

typedef ARRAY(Heartbeat) HeartbeatList;

MUST_CHECK bool heartbeat_write(const char *folder, const Manifest *manifest,
                                const Heartbeat *heartbeat, Error *error);
void heartbeat_remove(const char *folder, const Manifest *manifest, const Heartbeat *heartbeat);

/* Replaces the list's items, in the order of share_count and then share. */
MUST_CHECK bool heartbeats_read(const char *folder, const Manifest *manifest, HeartbeatList *list,
                                Error *error);

/* The longest row of a part that a replica left out for lack of cache. */
typedef struct {
    int64_t part;
    int64_t file, line;
    int64_t tokens, cache_tokens; /* that the row needs, and that the replica had */
} LongRow;

typedef ARRAY(LongRow) LongRowList;

MUST_CHECK bool long_row_write(const char *folder, const Manifest *manifest, const LongRow *row,
                               Error *error);

/* Replaces the list's items, in the order of their parts, some of which may exist by now. */
MUST_CHECK bool long_rows_read(const char *folder, const Manifest *manifest, LongRowList *list,
                               Error *error);

/* Appends the row's place and what it lacked. The text is safe for a terminal. */
void long_row_describe(const Manifest *manifest, const LongRow *row, Buffer *text);

#endif
